// How Headrace stores checksums in a safetensors file: as four entries of its own at the start of
// __metadata__, which hold the header's digest, the format version, the block size and the sums.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "format/safetensors/safetensors.hpp"

namespace headrace::format::safetensors {

/// Headrace pads a header so that the data starts on a multiple of this.
inline constexpr std::uint64_t data_alignment = 4096;

/// The block size for a file of this many bytes: fine enough for slices, yet with a short header.
std::uint64_t block_size_for(std::uint64_t bytes);

/// Removes Headrace's own entries from the metadata, and returns them.
std::map<std::string, std::string> take_own_entries(std::map<std::string, std::string>& metadata);

/// The start of a new file, up to the end of Headrace's entries. The header's length and its digest
/// are blank. The size depends only on the block size and on the number of sums.
std::string header_start(const Checksums& checksums);

/// Whether a file begins as Headrace writes one, even after damage: it has some of Headrace's four
/// keys, and each of those is at the offset where Headrace puts it. `start` may be any prefix.
bool has_own_key_layout(std::string_view start);

/// Parses Headrace's entries, which must come from a header that matches its digest.
Checksums parse_checksums(std::map<std::string, std::string> entries,
                          std::span<const StoredTensor> tensors, std::string_view file);

}  // namespace headrace::format::safetensors
