// The safetensors header: bytes in, a checked description out.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/tensor.hpp"
#include "poll.hpp"

namespace headrace {

/// A file starts with the header's length, in this many bytes, little-endian.
inline constexpr std::uint64_t length_prefix_size = 8;
/// The reference's limit. It also bounds the tensor count, at about two million.
inline constexpr std::uint64_t max_header_size = 100'000'000;

struct StoredTensor {
  TensorInfo info;
  std::uint64_t begin = 0;  ///< From the end of the header.
  std::uint64_t end = 0;
};

struct Header {
  std::vector<StoredTensor> tensors;
  std::optional<std::map<std::string, std::string>> metadata;
};

/// Unless `exact`, more may be missing.
[[noreturn]] void fail_truncated(std::string_view file, std::uint64_t size, std::uint64_t missing,
                                 bool exact);

/// The header's length, from a file's first bytes (up to sniff_size). Throws if the file cannot
/// be safetensors, and says what it is instead where that is known.
std::uint64_t header_size(std::string_view start, std::uint64_t file_size, std::string_view file);

/// Accepts exactly what the reference loader accepts. `data_size` is what follows the header in
/// the file. The tensors come back in file order.
Header parse_header(std::string_view json, std::uint64_t data_size, std::string_view file,
                    const Poll& poll = nullptr);

}  // namespace headrace
