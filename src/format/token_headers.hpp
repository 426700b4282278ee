// What llm.c's header, an IDX header and Megatron's index say about a file of raw records.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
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

}  // namespace headrace::format
