// The checksums of a file's tensors, as they stand in its __metadata__.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "safetensors.hpp"

namespace headrace {

/// Headrace pads a header so that the data starts on a multiple of this.
inline constexpr std::uint64_t data_alignment = 4096;

/// The CRC32C of each block of each tensor, in file order.
struct Checksums {
  std::uint64_t block_size = 0;
  std::vector<std::uint32_t> sums;

  std::uint64_t blocks_in(std::uint64_t bytes) const {
    return (bytes + block_size - 1) / block_size;
  }
};

/// Fine enough for slices, yet with a short header, for a file of this many bytes.
std::uint64_t block_size_for(std::uint64_t bytes);

/// Removes Headrace's own entries, and gives them.
std::map<std::string, std::string> take_own_entries(std::map<std::string, std::string>& metadata);

/// The start of a new file, up to the end of those entries. The header's length and its digest are
/// blank. The size depends only on the block size and on the number of sums.
std::string header_start(const Checksums& checksums);

/// Whether a file begins as Headrace writes one, even after damage: it has some of Headrace's four
/// keys, and each of those is at the offset where Headrace puts it. `start` may be any prefix.
bool has_own_key_layout(std::string_view start);

/// From the entries of a header whose seal is intact.
Checksums parse_checksums(std::map<std::string, std::string> entries,
                          std::span<const StoredTensor> tensors, std::string_view file);

}  // namespace headrace
