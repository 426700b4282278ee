// Numbers of bytes as text.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace headrace {

/// Such as "8.03 GB", in powers of 1000.
std::string format_bytes(std::uint64_t bytes);
/// Reads a number of bytes, or a size such as "1.5GB" or "16MiB". Unset for any other text.
std::optional<std::uint64_t> parse_bytes(std::string_view text);

}  // namespace headrace
