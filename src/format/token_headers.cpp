#include "format/token_headers.hpp"

#include <array>

#include "util/error.hpp"

namespace headrace::format {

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
  const std::uint64_t size = header + tokens * bit_width(dtype) / 8;
  if (file.size < size) fail_truncated(file.name, file.size, size - file.size, true);
  if (file.size > size) {
    fail(ErrorKind::format,
         "{}: has {} stray bytes after the {} tokens that its llm.c header counts", file.name,
         file.size - size, tokens);
  }
  return RawLayout{dtype, header};
}

// A Megatron index holds its magic number, a version, a dtype code, the counts of sequences and of
// documents, and then each sequence's length in tokens and each one's offset in bytes.
std::optional<DType> parse_megatron_index(const FileProbe& index, const FileProbe& tokens) {
  constexpr std::size_t code_at = 17;
  constexpr std::size_t lengths_at = 34;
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

}  // namespace headrace::format
