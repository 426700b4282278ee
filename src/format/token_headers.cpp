#include "format/token_headers.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::format {
namespace {

// Offsets in a Megatron index.
constexpr std::size_t code_at = 17;
constexpr std::size_t lengths_at = 34;

void check_counted_size(const FileProbe& file, std::uint64_t size, std::string_view header) {
  if (file.size < size) fail_truncated(file.name, file.size, size - file.size, true);
  if (file.size > size) {
    fail(ErrorKind::format, "{}: has {} stray bytes after the elements that its {} header counts",
         file.name, file.size - size, header);
  }
}

}  // namespace

std::optional<RawLayout> parse_llmc_header(const FileProbe& file) {
  constexpr std::uint64_t header = 1024;
  const auto magic = integer_at<std::uint32_t>(file.start, 0);
  const auto version = integer_at<std::uint32_t>(file.start, 4);
  if (magic == 20240522 && version == 1)
    fail(ErrorKind::format, "{}: holds llm.c's evaluation examples, not plain tokens", file.name);
  const bool is_gpt2 = magic == 20240520 && version == 1;
  const bool is_llama = magic == 20240801 && version == 7;
  if (!is_gpt2 && !is_llama) return std::nullopt;

  const DType dtype = is_gpt2 ? DType::u16 : DType::u32;
  const std::uint64_t tokens = integer_at<std::uint32_t>(file.start, 8);
  check_counted_size(file, header + tokens * bit_width(dtype) / 8, "llm.c");
  // GPT-2's <|endoftext|>, and Llama 3's <|begin_of_text|>.
  return RawLayout{dtype, header, std::nullopt, is_gpt2 ? 50256 : 128000};
}

// An IDX header holds two zero bytes, a dtype code, the number of dimensions, and then each
// dimension as a big-endian U32.
std::optional<RawLayout> parse_idx_header(const FileProbe& file) {
  constexpr unsigned first_code = 8;
  constexpr std::array<std::uint64_t, 7> widths{1, 1, 0, 2, 4, 4, 8};
  const unsigned code = integer_at<std::uint8_t>(file.start, 2) - first_code;
  const unsigned rank = integer_at<std::uint8_t>(file.start, 3);
  const std::uint64_t header = 4 + 4UL * rank;
  if (integer_at<std::uint16_t>(file.start, 0) != 0 || code >= widths.size() || rank == 0 ||
      header > file.start.size()) {
    return std::nullopt;
  }
  std::vector<std::uint64_t> shape;
  for (std::size_t at = 4; at < header; at += 4)
    shape.push_back(__builtin_bswap32(integer_at<std::uint32_t>(file.start, at)));
  const std::uint64_t bytes = checked_product(shape, widths.at(code)).value_or(0);
  // Tokens can begin with such a magic number. So unless the size is right, the dimensions must be
  // too small to be chance.
  const bool is_small = std::ranges::max(shape) < (rank == 1 ? 1U << 17U : 1U << 24U);
  const bool is_plausible = bytes == file.size - header || (is_small && bytes < 1UL << 40U);
  if (bytes == 0 || !is_plausible) return std::nullopt;
  if (widths.at(code) > 1) {
    fail(ErrorKind::format, "{}: is an IDX file of big-endian numbers; save its array as .npy",
         file.name);
  }
  check_counted_size(file, header + bytes, "IDX");
  shape.erase(shape.begin());
  return RawLayout{code == 0 ? DType::u8 : DType::i8, header, shape};
}

// A Megatron index holds its magic number, a version, a dtype code, the counts of sequences and of
// documents, and then each sequence's length in tokens and each one's offset in bytes.
std::optional<DType> parse_megatron_index(const FileProbe& index, const FileProbe& tokens) {
  constexpr std::array dtypes{DType::u8,  DType::i8,  DType::i16, DType::i32, DType::i64,
                              DType::f64, DType::f32, DType::u16, DType::u32, DType::u64};
  if (!index.start.starts_with(megatron_index_magic)) return std::nullopt;
  const unsigned code = integer_at<std::uint8_t>(index.start, code_at);
  if (code < 1 || code > dtypes.size())
    fail(ErrorKind::format, "{}: is a Megatron index with the unknown dtype {}", index.name, code);
  const DType dtype = dtypes.at(code - 1);

  const auto sequences = integer_at<std::uint64_t>(index.start, code_at + 1);
  if (sequences == 0 || index.size < lengths_at || sequences > (index.size - lengths_at) / 12)
    return dtype;
  const std::uint64_t length =
      integer_at<std::uint32_t>(index.read({lengths_at + 4 * sequences - 4, 4}), 0);
  const auto offset =
      integer_at<std::uint64_t>(index.read({lengths_at + 12 * sequences - 8, 8}), 0);
  const std::uint64_t size = offset + length * bit_width(dtype) / 8;
  if (tokens.size < size) fail_truncated(tokens.name, tokens.size, size - tokens.size, true);
  return dtype;
}

std::pair<Extent, Extent> locate_megatron_arrays(const FileProbe& index) {
  const auto sequences = integer_at<std::uint64_t>(index.start, code_at + 1);
  const auto documents = integer_at<std::uint64_t>(index.start, code_at + 9);
  const Extent offsets{lengths_at + 4 * sequences, 8 * sequences};
  if (std::max(sequences, documents) > index.size || offsets.end() + 8 * documents > index.size)
    fail(ErrorKind::format, "{}: is a Megatron index that was cut short", index.name);
  return {offsets, {offsets.end(), 8 * documents}};
}

}  // namespace headrace::format
