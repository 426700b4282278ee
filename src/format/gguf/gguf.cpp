#include "format/gguf/gguf.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "format/gguf/values.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::format::gguf {
namespace {

using GgufMetadata = std::map<std::string, std::string>;

constexpr std::string_view gguf_magic = "GGUF";
constexpr std::uint64_t default_alignment = 32;
constexpr std::uint32_t max_gguf_rank = 16;

struct TensorType {
  std::uint32_t number;
  std::string_view name;
  /// The weights and the bytes in a block. Both are 0 for a plain type, whose name is a dtype's.
  std::uint64_t block_weights = 0;
  std::uint64_t block_bytes = 0;
};

constexpr auto tensor_types = std::to_array<TensorType>({
    {0, "F32"},
    {1, "F16"},
    {2, "Q4_0", 32, 18},
    {3, "Q4_1", 32, 20},
    {6, "Q5_0", 32, 22},
    {7, "Q5_1", 32, 24},
    {8, "Q8_0", 32, 34},
    {9, "Q8_1", 32, 40},
    {10, "Q2_K", 256, 84},
    {11, "Q3_K", 256, 110},
    {12, "Q4_K", 256, 144},
    {13, "Q5_K", 256, 176},
    {14, "Q6_K", 256, 210},
    {15, "Q8_K", 256, 292},
    {16, "IQ2_XXS", 256, 66},
    {17, "IQ2_XS", 256, 74},
    {18, "IQ3_XXS", 256, 98},
    {19, "IQ1_S", 256, 50},
    {20, "IQ4_NL", 32, 18},
    {21, "IQ3_S", 256, 110},
    {22, "IQ2_S", 256, 82},
    {23, "IQ4_XS", 256, 136},
    {24, "I8"},
    {25, "I16"},
    {26, "I32"},
    {27, "I64"},
    {28, "F64"},
    {29, "IQ1_M", 256, 56},
    {30, "BF16"},
    {34, "TQ1_0", 256, 54},
    {35, "TQ2_0", 256, 66},
    {39, "MXFP4", 32, 17},
    {40, "NVFP4", 64, 36},
    {41, "Q1_0", 128, 18},
});

void check_gguf_version(std::uint32_t version, std::string_view file) {
  if (version == 2 || version == 3) return;
  if (version != 0 && version % 65536 == 0) {
    fail(ErrorKind::format,
         "{}: is big-endian GGUF; make it little-endian with gguf-convert-endian", file);
  }
  fail(ErrorKind::format, "{}: is GGUF of version {}, and only 2 and 3 are known", file, version);
}

std::uint64_t number_in(const GgufMetadata& metadata, const std::string& key,
                        std::uint64_t if_absent, std::string_view file) {
  const auto found = metadata.find(key);
  if (found == metadata.end()) return if_absent;
  if (const auto number = parse_number<std::uint32_t>(found->second)) return *number;
  fail(ErrorKind::format, "{}: its {} is {}, which is no count", file, key, quote(found->second));
}

// The entry's offset counts from the start of the data. A quantized type goes into the metadata.
IndexEntry read_tensor(ByteCursor& in, GgufMetadata& metadata) {
  TensorInfo info{read_name(in)};
  const auto reject = [&](const std::string& cause) {
    fail(ErrorKind::format, "{}: tensor {} {}", in.file(), quote(info.name), cause);
  };
  const auto rank = in.number<std::uint32_t>();
  if (rank > max_gguf_rank)
    reject(fmt::format("has {} dimensions, and may have at most {}", rank, max_gguf_rank));
  info.shape.resize(rank);
  for (std::size_t d = rank; d-- > 0;) info.shape[d] = in.number<std::uint64_t>();

  const auto number = in.number<std::uint32_t>();
  const auto* type = std::ranges::find(tensor_types, number, &TensorType::number);
  if (type == tensor_types.end())
    reject(
        fmt::format("has the GGUF type {}, which this version of Headrace does not know", number));
  if (type->block_weights == 0) {
    info.dtype = *find_dtype(type->name);
  } else {
    if (rank == 0 || info.shape.back() % type->block_weights != 0) {
      reject(fmt::format("is {} {}, but its rows must be whole blocks of {}", type->name,
                         format_shape(info.shape), type->block_weights));
    }
    info.shape.back() = checked_multiply(info.shape.back() / type->block_weights, type->block_bytes)
                            .value_or(UINT64_MAX);
    metadata[std::string(tensor_type_prefix) + info.name] = type->name;
  }
  return {std::move(info), in.number<std::uint64_t>()};
}

// The keys about a split describe one file and not the model, so they leave the metadata.
std::optional<Split> take_split(GgufMetadata& metadata, std::string_view file) {
  const Split split{number_in(metadata, "split.no", 0, file),
                    number_in(metadata, "split.count", 1, file)};
  for (const char* key : {"split.no", "split.count", "split.tensors.count"}) metadata.erase(key);
  if (split.count <= 1) return std::nullopt;
  if (split.number >= split.count)
    fail(ErrorKind::format, "{}: calls itself shard {} of {}", file, split.number + 1, split.count);
  return split;
}

bool sniff_gguf(std::string_view start) { return start.starts_with(gguf_magic); }

TensorIndex parse_gguf(const FileProbe& file, bool /*wants_checksums*/) {
  ByteCursor in(file);
  in.take(gguf_magic.size());
  check_gguf_version(in.number<std::uint32_t>(), file.name);
  const auto tensors = in.number<std::uint64_t>();
  const auto keys = in.number<std::uint64_t>();
  TensorIndex index;
  GgufMetadata& metadata = index.metadata.emplace();
  for (std::uint64_t i = 0; i < keys; ++i) read_metadata_entry(in, index);
  for (std::uint64_t i = 0; i < tensors; ++i) index.entries.push_back(read_tensor(in, metadata));
  index.split = take_split(metadata, file.name);
  // A key that was removed, or that a tensor's type has replaced, may have held an array.
  std::erase_if(index.late_metadata, [&](const auto& late) {
    const auto entry = metadata.find(late.first);
    return entry == metadata.end() || !entry->second.empty();
  });

  const auto alignment = number_in(metadata, "general.alignment", default_alignment, file.name);
  if (!std::has_single_bit(alignment))
    fail(ErrorKind::format, "{}: its alignment of {} is no power of two", file.name, alignment);
  const std::uint64_t data_start = align_up(in.position(), alignment);
  std::uint64_t end = 0;
  for (IndexEntry& entry : index.entries) {
    end = std::max(end, data_start + check_entry(entry, INT64_MAX, file.name).end());
    entry.offset += data_start;
  }
  if (end > file.size) fail_truncated(file.name, file.size, end - file.size, false);
  return index;
}

constexpr std::array<std::string_view, 1> gguf_extensions{".gguf"};

}  // namespace

const Format gguf_format{gguf_extensions, sniff_gguf, parse_gguf};

}  // namespace headrace::format::gguf
