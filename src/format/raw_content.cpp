#include "format/raw_content.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <string>

#include "format/packed/packed.hpp"
#include "format/sniff.hpp"
#include "format/token_headers.hpp"
#include "util/arithmetic.hpp"
#include "util/crc32c.hpp"
#include "util/text.hpp"

namespace headrace::format {
namespace {

using namespace std::string_view_literals;

bool has_at(std::string_view bytes, std::size_t offset, std::string_view wanted) {
  return offset <= bytes.size() && bytes.substr(offset).starts_with(wanted);
}

std::string last_bytes(const FileProbe& file, std::uint64_t max_size) {
  const std::uint64_t size = std::min(max_size, file.size);
  if (file.size == file.start.size()) return std::string(file.start.substr(file.size - size));
  return file.read({file.size - size, size});
}

bool begins_and_ends_with(const FileProbe& file, std::string_view magic) {
  return file.start.starts_with(magic) && last_bytes(file, magic.size()) == magic;
}

// MATLAB puts a user block before HDF5's own signature, so it is recognized by that.
bool is_hdf5(const FileProbe& file) {
  return file.start.starts_with("\x89HDF\r\n\x1a\n") || file.start.starts_with("MATLAB 7.3 MAT");
}

// An Arrow stream begins with a continuation mark, the length of the schema, and the offset of the
// schema's root table.
bool is_arrow_stream(const FileProbe& file) {
  const auto length = integer_at<std::uint32_t>(file.start, 4);
  const auto root = integer_at<std::uint32_t>(file.start, 8);
  return file.start.starts_with("\xff\xff\xff\xff") && length % 8 == 0 && length < file.size &&
         root < length && (root == 16 || root == 20) &&
         last_bytes(file, 8) == "\xff\xff\xff\xff\0\0\0\0"sv;
}

// MDS and LitData files begin with a count of samples, and then an offset for each sample and for
// the end of the file.
bool is_sample_table(const FileProbe& file) {
  const std::uint64_t samples = integer_at<std::uint32_t>(file.start, 0);
  const std::uint64_t first = integer_at<std::uint32_t>(file.start, 4);
  const std::uint64_t second = integer_at<std::uint32_t>(file.start, 8);
  if (samples == 0 || first < 4 * (samples + 2) || second < first || second > file.size)
    return false;
  // MDS describes its columns in JSON, which identifies a shard that was cut short too.
  const std::uint64_t last_at = 4 * (samples + 1);
  const std::string last = file.read({last_at, std::min<std::uint64_t>(16, file.size - last_at)});
  return integer_at<std::uint32_t>(last, 0) == file.size || has_at(last, 4, "{\"column_");
}

// Blosc's 16-byte header ends with the size of the whole.
bool is_blosc(const FileProbe& file) {
  const auto version = integer_at<std::uint8_t>(file.start, 0);
  return version >= 2 && version <= 5 && integer_at<std::uint8_t>(file.start, 1) == 1 &&
         integer_at<std::uint8_t>(file.start, 3) > 0 &&
         integer_at<std::uint32_t>(file.start, 12) == file.size;
}

// In a TFRecord file, the first record's length is followed by its masked CRC32C.
bool is_tfrecord(const FileProbe& file) {
  if (file.start.size() < 16) return false;
  const std::uint32_t crc = crc32c(std::as_bytes(std::span(file.start.substr(0, 8))));
  return std::rotr(crc, 15) + 0xa282ead8U == integer_at<std::uint32_t>(file.start, 8);
}

bool is_gzip(const FileProbe& file) {
  const auto byte = [&](std::size_t at) { return integer_at<std::uint8_t>(file.start, at); };
  return file.size >= 18 && file.start.starts_with("\x1f\x8b\x08") && byte(3) < 32 &&
         (byte(8) == 0 || byte(8) == 2 || byte(8) == 4) && (byte(9) < 20 || byte(9) == 255);
}

bool is_pickle(const FileProbe& file) {
  const auto protocol = integer_at<std::uint8_t>(file.start, 1);
  if (!file.start.starts_with('\x80') || protocol < 2 || protocol > 5) return false;
  if (has_at(file.start, 2, "\x8a\x0a\x6c\xfc\x9c\x46")) return true;  // torch.save before 1.6
  if (protocol >= 4 && has_at(file.start, 2, "\x95")) {
    const auto frame = integer_at<std::uint64_t>(file.start, 3);
    return frame > 0 && frame < file.size && last_bytes(file, 1) == ".";
  }
  // The first opcode makes a list or a dict, which is memoized, or names a class.
  return std::ranges::any_of(std::array{"]q\0"sv, "}q\0"sv, "cnumpy"sv, "ccollections"sv},
                             [&](auto opcodes) { return has_at(file.start, 2, opcodes); });
}

struct Signature {
  std::size_t offset;
  std::string_view bytes;
  std::string_view format;
};

constexpr std::string_view arrow = "an Arrow or Feather file; save its column as .npy";
constexpr std::string_view damaged_npy = "a .npy file whose first bytes are damaged";

constexpr std::array signatures{
    Signature{0, "ARROW1\0\0"sv, arrow},
    Signature{0, "LITPKDS", "a packed dataset of lit-gpt; save its tokens as .npy"},
    Signature{0, "PAR1\x15", "a Parquet file; save its column as .npy"},
    Signature{0, "PK\x03\x04", "a zip archive, as .npz and torch.save files are; save it as .npy"},
    Signature{0, "\x28\xb5\x2f\xfd", "compressed with Zstandard; decompress it first"},
    Signature{0, "\x04\x22\x4d\x18", "compressed with LZ4; decompress it first"},
    Signature{0, "\xfd\x37zXZ\0"sv, "compressed with xz; decompress it first"},
    Signature{4, "1AY&SY", "compressed with bzip2; decompress it first"},
    Signature{0, "7z\xbc\xaf\x27\x1c", "a 7-Zip archive; extract it first"},
    Signature{257, "ustar", "a tar archive; extract it first"},
    Signature{0, megatron_index_magic, "a Megatron index; name only the .bin files beside it"},
    Signature{0, "TNTIDX\0\0"sv, "a fairseq index; name only the .bin files beside it"},
    Signature{0, "GGUF\x03\0\0\0"sv, "a GGUF file, which is not supported"},
    Signature{0, "SQLite format 3\0"sv, "an SQLite database; save its records as .npy"},
    Signature{16, "\xde\xc0\xef\xbe\x01\0\0\0"sv, "an LMDB database; save its records as .npy"},
    Signature{0, "\x89PNG\r\n\x1a\n", "a PNG image; decode it first"},
    Signature{6, "JFIF\0"sv, "a JPEG image; decode it first"},
    Signature{6, "Exif\0\0"sv, "a JPEG image; decode it first"},
    Signature{0, "fLaC\0\0\0\x22"sv, "FLAC audio; decode it first"},
    Signature{10, "{'descr':", damaged_npy},
    Signature{12, "{'descr':", damaged_npy},
};

bool is_printable(unsigned char c) { return (c >= ' ' && c <= '~') || (c >= '\t' && c <= '\r'); }

// Whether the bytes are UTF-8, or nearly all ASCII as Latin-1 text is, with no control codes. They
// may begin and end within a character.
bool is_text(std::string_view bytes) {
  std::size_t stray = 0;
  unsigned continuations = 0;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    const auto c = static_cast<unsigned char>(bytes[i]);
    if (c < 0x80 && !is_printable(c)) return false;
    const auto ones = static_cast<unsigned>(std::countl_one(c));
    if (ones == 1 && continuations > 0) {
      --continuations;
      continue;
    }
    const bool was_cut_off = i < 3 && bytes.size() == sniff_size;
    if (continuations > 0 || ones > 4 || (ones == 1 && !was_cut_off)) ++stray;
    continuations = ones >= 2 && ones <= 4 ? ones - 1 : 0;
  }
  return stray * 20 <= bytes.size();
}

bool is_utf16_text(std::string_view start) {
  if (!is_utf16(start) || start.size() < 12) return false;
  const std::size_t low = start[0] == '\xff' ? 0 : 1;
  for (std::size_t i = 2; i + 1 < start.size(); i += 2) {
    if (!is_printable(static_cast<unsigned char>(start[i + low])) || start[i + 1 - low] != '\0')
      return false;
  }
  return true;
}

// Numbers that are equal or close can all consist of printable bytes. Their most significant bytes
// are then the same, which in text holds only for separators.
bool are_close_numbers(std::string_view start, std::size_t width) {
  std::string tops;
  for (std::size_t i = width - 1; i < start.size(); i += width) tops += start[i];
  if (tops.size() < 2 || tops.find_first_of(" ,\t\n") != std::string::npos) return false;
  const auto [lowest, highest] = std::ranges::minmax(tops);
  return highest - lowest <= 1;
}

bool is_named_as_text(std::string_view name) {
  const std::string lower = lower_case(name);
  return std::ranges::any_of(std::array{".html", ".htm", ".xml", ".txt", ".json", ".jsonl"},
                             [&](const char* ending) { return lower.ends_with(ending); });
}

bool is_error_message(const FileProbe& file) {
  if (!is_text(file.start)) return false;
  if (file.size <= 64 * KiB && trim(file.start).starts_with("{\"")) return true;
  const std::string text = lower_case(file.start);
  return file.size <= KiB &&
         std::ranges::any_of(
             std::array{"error", "not found", "denied", "forbidden", "unauthorized", "invalid",
                        "restricted", "expired", "unavailable", "too many requests", "rate limit",
                        "bad request", "gateway", "timeout"},
             [&](const char* word) { return text.find(word) != std::string::npos; });
}

}  // namespace

std::optional<std::string_view> container_format(const FileProbe& file, bool skips_header) {
  for (const Signature& each : signatures) {
    if (has_at(file.start, each.offset, each.bytes)) return each.format;
  }
  if (!skips_header && is_hdf5(file)) return "an HDF5 file; save its dataset as .npy";
  if (!skips_header && file.start.starts_with("RIFF") && has_at(file.start, 8, "WAVE"))
    return "WAV audio; give the size of its header, or save its samples as .npy";
  if (begins_and_ends_with(file, "FEA1") || is_arrow_stream(file)) return arrow;
  if (begins_and_ends_with(file, "PAR1")) return "a Parquet file; save its column as .npy";
  if (is_gzip(file)) return "compressed with gzip; decompress it first";
  if (is_blosc(file)) return "compressed with Blosc, as a Zarr chunk is; save the array as .npy";
  if (is_tfrecord(file)) return "a TFRecord file; save its records as .npy";
  if (is_pickle(file)) return "a Python pickle, which is never opened; save its records as .npy";
  if (!skips_header && is_sample_table(file))
    return "an MDS shard or a LitData chunk; save its samples as .npy";
  return std::nullopt;
}

std::optional<std::string_view> unwanted_text(const FileProbe& file, std::size_t width) {
  constexpr std::uint64_t shortest_text = 6;  // fewer bytes are too often printable by chance
  constexpr std::uint64_t largest_error_page = MiB;
  const bool may_be_corpus = width == 1;
  const bool is_corpus = may_be_corpus && is_named_as_text(file.name);
  const bool is_page =
      is_web_page(file.start) && !is_corpus && (!may_be_corpus || file.size <= largest_error_page);
  if (is_page || is_lfs_pointer(file.start)) return foreign_format(file.start);
  if (is_corpus || file.size < shortest_text) return std::nullopt;
  // The end is looked at too, since raw records may follow a header of text.
  const bool is_unwanted = may_be_corpus
                               ? is_error_message(file)
                               : is_utf16_text(file.start) ||
                                     (is_text(file.start) && !are_close_numbers(file.start, width));
  if (!is_unwanted || !(is_utf16(file.start) || is_text(last_bytes(file, sniff_size))))
    return std::nullopt;
  return may_be_corpus ? "text that looks like a server's error; download it again, or name it "
                         ".txt if it is a corpus"
                       : "text, such as a server's error; download it again, or tokenize it";
}

bool begins_as_tensors(std::string_view start) {
  if (packed::looks_packed(start)) return true;
  if (!looks_like_header_length(start)) return false;
  const std::string_view header = trim(start.substr(8)).substr(0, 16);
  return header.size() == 16 && header.starts_with('{') && is_text(header);
}

}  // namespace headrace::format
