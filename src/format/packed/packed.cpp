#include "format/packed/packed.hpp"

#include <array>
#include <cstring>

#include "codec/compressor.hpp"
#include "format/digest.hpp"
#include "format/names.hpp"
#include "format/safetensors/checksums.hpp"
#include "node/memory.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::format::packed {
namespace {

// This is absurd as the length of a safetensors header, and a transfer as text would change it.
constexpr std::string_view packed_magic = "\x89HRPACK\n";

// Version 2 adds the codec `ans`. Files with another codec stay readable by earlier releases.
constexpr std::uint32_t version_of(Codec codec) { return codec == Codec::ans ? 2 : 1; }

// The magic number, the version and the last word keep their places in every version.
struct Preamble {
  std::array<char, packed_magic.size()> mark{};
  std::uint32_t version = 0;
  std::uint32_t codec = 0;
  std::uint64_t data_size = 0;
  std::uint32_t header_size = 0;
  std::uint32_t header_crc = 0;
  std::uint32_t index_crc = 0;
  std::uint32_t own_crc = 0;

  std::string_view text() const { return {reinterpret_cast<const char*>(this), sizeof *this}; }
};
static_assert(sizeof(Preamble) == 40);

std::uint32_t crc_of(std::string_view text) { return crc32c(std::as_bytes(std::span(text))); }

std::uint32_t crc_of(const Preamble& preamble) {
  return crc_of(preamble.text().substr(0, offsetof(Preamble, own_crc)));
}

void check_section(bool is_intact, std::string_view section, std::string_view file) {
  if (is_intact) return;
  fail(ErrorKind::checksum, "{}: its {} is damaged; restore the file from a copy", file, section);
}

void check_not_truncated(std::uint64_t end, std::uint64_t file_size, std::string_view file) {
  if (end > file_size) fail_truncated(file, file_size, end - file_size, false);
}

Preamble parse_preamble(std::string_view start, std::uint64_t file_size, std::string_view file) {
  check_not_truncated(sizeof(Preamble), file_size, file);
  Preamble preamble;
  std::memcpy(&preamble, start.data(), sizeof preamble);
  check_section(crc_of(preamble) == preamble.own_crc, "preamble", file);
  check_version(preamble.version, file, version_of(Codec::ans));
  if (preamble.codec >= codec::codec_count) {
    throw Error(ErrorKind::format,
                fmt::format("{}: has codec number {}, which this Headrace lacks; upgrade it", file,
                            preamble.codec),
                ErrorCause::unsupported);
  }
  check_section(
      preamble.header_size >= safetensors::length_prefix_size &&
          preamble.header_size <= safetensors::length_prefix_size + safetensors::max_header_size &&
          preamble.data_size <= INT64_MAX / 2,
      "preamble", file);
  return preamble;
}

std::uint64_t index_offset(const codec::Framing& framing) {
  return sizeof(Preamble) + framing.data().offset;
}

safetensors::FileHeader parse_packed_header(const FileProbe& file) {
  const Preamble preamble = parse_preamble(file.start, file.size, file.name);
  check_not_truncated(sizeof preamble + preamble.header_size, file.size, file.name);
  safetensors::FileHeader parsed{file.read({sizeof preamble, preamble.header_size})};
  const std::string_view json =
      std::string_view(parsed.text).substr(safetensors::length_prefix_size);
  const auto length = integer_at<std::uint64_t>(parsed.text, 0);
  check_section(crc_of(parsed.text) == preamble.header_crc && length == json.size(), "header",
                file.name);
  parsed.header = safetensors::parse_header(json, preamble.data_size, file.name);

  codec::Framing framing(static_cast<Codec>(preamble.codec), parsed.text.size());
  for (const safetensors::StoredTensor& tensor : parsed.header.tensors) framing.add(tensor.info);
  const std::uint64_t end = packed_header_size(framing);
  check_not_truncated(end, file.size, file.name);
  // `Frames` keeps the index, and the offset of each frame.
  node::check_host_memory(file.name,
                          framing.index_size() + framing.count() * sizeof(std::uint64_t));
  std::string index = file.read({index_offset(framing), end - index_offset(framing)});
  check_section(crc_of(index) == preamble.index_crc, "index", file.name);
  parsed.frames = std::make_unique<codec::Frames>(std::string(file.name), std::move(framing),
                                                  std::move(index), Extent{end, file.size - end});
  return parsed;
}

TensorIndex parse_packed(const FileProbe& file, bool wants_checksums) {
  return safetensors::index_from_header(parse_packed_header(file), file.name, wants_checksums);
}

constexpr std::array packed_extensions{packed_extension};

}  // namespace

const Format packed_format{packed_extensions, looks_packed, parse_packed};

bool looks_packed(std::string_view start) {
  if (start.starts_with(packed_magic)) return true;
  if (start.size() < sizeof(Preamble)) return false;
  // The preamble's checksum still identifies a file whose magic number is damaged.
  Preamble preamble;
  std::memcpy(&preamble, start.data(), sizeof preamble);
  packed_magic.copy(preamble.mark.data(), packed_magic.size());
  return crc_of(preamble) == preamble.own_crc;
}

std::uint64_t packed_header_size(const codec::Framing& framing) {
  return align_up(index_offset(framing) + framing.index_size(), codec::frame_alignment);
}

safetensors::FileHeader parse_file_header(const FileProbe& file) {
  return looks_packed(file.start) ? parse_packed_header(file)
                                  : safetensors::parse_safetensors_header(file);
}

std::string packed_header(const codec::Framing& framing, std::string_view header,
                          std::string index) {
  index.resize(packed_header_size(framing) - index_offset(framing));
  Preamble preamble{.version = version_of(framing.codec()),
                    .codec = static_cast<std::uint32_t>(framing.codec()),
                    .data_size = framing.data().size,
                    .header_size = static_cast<std::uint32_t>(header.size()),
                    .header_crc = crc_of(header),
                    .index_crc = crc_of(index)};
  packed_magic.copy(preamble.mark.data(), packed_magic.size());
  preamble.own_crc = crc_of(preamble);
  return std::string(preamble.text()).append(header).append(index);
}

// Another program may carry Headrace's checksums into a file with new data, but not their layout.
bool begins_with_checksum(std::string_view start) {
  const std::uint64_t data_start =
      safetensors::length_prefix_size + integer_at<std::uint64_t>(start, 0);
  return looks_packed(start) ||
         (safetensors::has_own_key_layout(start) && data_start % safetensors::data_alignment == 0);
}

}  // namespace headrace::format::packed
