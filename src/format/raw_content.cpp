#include "format/raw_content.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <string>

#include "format/packed/packed.hpp"
#include "format/raw_text.hpp"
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

bool begins_and_ends_with(const FileProbe& file, std::string_view magic) {
  return file.start.starts_with(magic) && last_bytes(file, magic.size()) == magic;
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

constexpr std::string_view arrow =
    "an Arrow or Feather file; convert its column with headrace.prepare";
constexpr std::string_view hdf5 = "an HDF5 file; save its dataset as .npy";
constexpr std::string_view netcdf = "a NetCDF file; save its variable as .npy";
constexpr std::string_view tiff = "a TIFF image; decode it first";
constexpr std::string_view damaged_npy = "a .npy file whose first bytes are damaged";

constexpr std::array signatures{
    Signature{0, "ARROW1\0\0"sv, arrow},
    Signature{0, "LITPKDS", "a packed dataset of lit-gpt; save its tokens as .npy"},
    Signature{0, "PAR1\x15", "a Parquet file; convert its column with headrace.prepare"},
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
    Signature{0, "GIF87a", "a GIF image; decode it first"},
    Signature{0, "GIF89a", "a GIF image; decode it first"},
    Signature{8, "WEBPVP8", "a WebP image; decode it first"},
    Signature{0, "OggS\0\x02"sv, "Ogg audio; decode it first"},
    Signature{0, "%PDF-", "a PDF document; extract and tokenize its text"},
    Signature{0, "Rar!\x1a\x07", "a RAR archive; extract it first"},
    Signature{4, "sNaPpY", "compressed with Snappy; decompress it first"},
    Signature{0, "Obj\x01", "an Avro file; save its records as .npy"},
    Signature{0, "\x0a\x23\xd7\xce", "a RecordIO file; save its records as .npy"},
    Signature{0, "fLaC\0\0\0\x22"sv, "FLAC audio; decode it first"},
    Signature{10, "{'descr':", damaged_npy},
    Signature{12, "{'descr':", damaged_npy},
};

// Formats that can keep raw records after their header.
constexpr std::array header_signatures{
    Signature{0, "\x89HDF\r\n\x1a\n", hdf5},
    Signature{0, "MATLAB 7.3 MAT", hdf5},  // this user block precedes HDF5's own signature
    Signature{0, "MATLAB 5.0 MAT", "a MATLAB file; save its array as .npy"},
    Signature{8, "WAVE", "WAV audio; give the size of its header, or save its samples as .npy"},
    Signature{8, "AIFF", "AIFF audio; save its samples as .npy"},
    Signature{0, "NIST_1A\n", "SPHERE audio; save its samples as .npy"},
    Signature{0, "CDF\x01", netcdf},
    Signature{0, "CDF\x02", netcdf},
    Signature{0, "CDF\x05", netcdf},
    Signature{0, "SIMPLE  =", "a FITS file; save its array as .npy"},
    Signature{0, "NRRD000", "an NRRD file; save its array as .npy"},
    Signature{128, "DICM", "a DICOM file; save its pixels as .npy"},
    Signature{0, "II*\0"sv, tiff},
    Signature{0, "MM\0*"sv, tiff},
};

// The 348-byte header of NIfTI begins with its own size and ends with the magic number.
bool is_nifti(const FileProbe& file) {
  return integer_at<std::uint32_t>(file.start, 0) == 348 && has_at(file.start, 344, "n+1\0"sv);
}

// A .fbin or .u8bin file of vectors begins with its numbers of rows and columns.
bool is_counted_matrix(const FileProbe& file) {
  const std::uint64_t rows = integer_at<std::uint32_t>(file.start, 0);
  const std::uint64_t columns = integer_at<std::uint32_t>(file.start, 4);
  if (file.size < KiB || rows < 2 || columns < 2 || (file.size - 8) % (rows * columns) != 0)
    return false;
  const std::uint64_t width = (file.size - 8) / (rows * columns);
  return width == 1 || width == 2 || width == 4;
}

std::optional<std::string_view> find_signature(std::span<const Signature> all,
                                               const FileProbe& file) {
  for (const Signature& each : all) {
    if (has_at(file.start, each.offset, each.bytes)) return each.format;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string_view> container_format(const FileProbe& file, bool skips_header) {
  if (const auto format = find_signature(signatures, file)) return format;
  if (begins_and_ends_with(file, "FEA1") || is_arrow_stream(file)) return arrow;
  if (begins_and_ends_with(file, "PAR1"))
    return "a Parquet file; convert its column with headrace.prepare";
  if (is_gzip(file)) return "compressed with gzip; decompress it first";
  if (is_blosc(file)) return "compressed with Blosc, as a Zarr chunk is; save the array as .npy";
  if (is_tfrecord(file)) return "a TFRecord file; save its records as .npy";
  if (is_pickle(file)) return "a Python pickle, which is never opened; save its records as .npy";
  if (skips_header) return std::nullopt;
  if (is_sample_table(file)) return "an MDS shard or a LitData chunk; save its samples as .npy";
  if (is_nifti(file)) return "a NIfTI file; save its array as .npy";
  if (is_counted_matrix(file))
    return "a matrix after its two dimensions, as .fbin files are; give a header of 8 bytes";
  return find_signature(header_signatures, file);
}

bool begins_as_tensors(std::string_view start) {
  if (packed::looks_packed(start)) return true;
  if (!looks_like_header_length(start)) return false;
  const std::string_view header = trim(start.substr(8)).substr(0, 16);
  return header.size() == 16 && header.starts_with('{') && is_text(header);
}

}  // namespace headrace::format
