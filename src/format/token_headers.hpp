// What llm.c's header, an IDX header and Megatron's index say about a file of raw records.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "format/sniff.hpp"
#include "headrace/dtype.hpp"

namespace headrace::format {

inline constexpr std::string_view megatron_index_magic{"MMIDIDX\0\0", 9};

/// Where the elements of a raw file begin, and what they are.
struct RawLayout {
  DType dtype = DType::u8;
  std::uint64_t header = 0;
  std::optional<std::vector<std::uint64_t>> record_shape = std::nullopt;  ///< If the file says.
  /// The token with which each document begins, if the header is llm.c's.
  std::optional<std::uint64_t> start_token = std::nullopt;
  std::string megatron_index;  ///< The location of the file's index, or empty.

  /// Whether the file is known to hold a stream of tokens, which may end anywhere in a record.
  bool holds_tokens() const { return start_token || !megatron_index.empty(); }
};

/// Unset unless the file begins with llm.c's header. Throws unless it holds the tokens that the
/// header counts.
std::optional<RawLayout> parse_llmc_header(const FileProbe& file);

/// Unset unless the file begins with an IDX header, as MNIST's files do. Throws unless the file
/// holds the elements that the header counts, and those are single bytes.
std::optional<RawLayout> parse_idx_header(const FileProbe& file);

/// The dtype of the .bin file `tokens`. Unset unless `index` is Megatron's. Throws if `tokens` is
/// shorter than the index says.
std::optional<DType> parse_megatron_index(const FileProbe& index, const FileProbe& tokens);

/// Where a Megatron index has its two arrays of 64-bit numbers: each sequence's offset in bytes,
/// and each document's first sequence. Throws if the index is too short for them.
std::pair<Extent, Extent> locate_megatron_arrays(const FileProbe& index);

}  // namespace headrace::format
