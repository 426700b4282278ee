// The digest that a header or a manifest carries of itself. It is the same in every version.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace headrace {

/// Of what this build writes, and the newest that it reads. docs/formats.md describes each.
inline constexpr std::uint64_t format_version = 1;

/// The JSON member that a text must hold before it is sealed.
inline constexpr std::string_view blank_seal = R"("headrace.digest":"00000000")";

/// Fills that member in, and gives the digest.
std::string seal(std::string& text);

/// The digest, if the text is as it was sealed.
std::optional<std::string> intact_seal(std::string_view text);

/// Throws unless this build reads that version.
void check_version(std::uint64_t version, std::string_view file);

}  // namespace headrace
