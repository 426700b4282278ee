// The digest of a safetensors header or of a manifest: the CRC32C of its text, stored in that text.
// It is computed with the digest's own digits as zeros, and in the same way in every version.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace headrace::format {

/// The version of the headers and manifests that this build writes, and the newest that it reads.
/// docs/formats.md describes each version.
inline constexpr std::uint64_t format_version = 1;

/// The JSON member that `write_digest` fills in.
inline constexpr std::string_view blank_digest = R"("headrace.digest":"00000000")";

/// Fills in the text's `blank_digest`, which it must contain, and returns the digest.
std::string write_digest(std::string& text);

/// The text's digest. Unset if it has none, or does not match it.
std::optional<std::string> verified_digest(std::string_view text);

/// Throws unless the version is from 1 to `newest`.
void check_version(std::uint64_t version, std::string_view file,
                   std::uint64_t newest = format_version);

}  // namespace headrace::format
