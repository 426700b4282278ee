#include "packed.hpp"

#include <array>
#include <cstring>

#include "compressor.hpp"
#include "crc32c.hpp"
#include "fail.hpp"
#include "headrace/detail/memory.hpp"
#include "seal.hpp"

namespace headrace {
namespace {

// As the length of a safetensors header it is absurd, and a transfer as text would change it.
constexpr std::string_view magic = "\x89HRPACK\n";

// The magic, the version and the last word keep their places in every version.
struct Preamble {
  std::array<char, magic.size()> mark{};
  std::uint32_t version = format_version;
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

void check_part(bool is_intact, std::string_view part, std::string_view file) {
  if (is_intact) return;
  fail(ErrorKind::checksum, "{}: its {} is damaged; restore the file from a copy", file, part);
}

void check_room(std::uint64_t end, std::uint64_t file_size, std::string_view file) {
  if (end > file_size) fail_truncated(file, file_size, end - file_size, false);
}

Preamble parse_preamble(std::string_view start, std::uint64_t file_size, std::string_view file) {
  check_room(sizeof(Preamble), file_size, file);
  Preamble preamble;
  std::memcpy(&preamble, start.data(), sizeof preamble);
  check_part(crc_of(preamble) == preamble.own_crc, "preamble", file);
  check_version(preamble.version, file);
  if (preamble.codec >= codec_count) {
    throw Error(ErrorKind::format,
                fmt::format("{}: has codec number {}, which this Headrace lacks; upgrade it", file,
                            preamble.codec),
                ENOTSUP);
  }
  check_part(preamble.header_size >= length_prefix_size &&
                 preamble.header_size <= length_prefix_size + max_header_size &&
                 preamble.data_size <= INT64_MAX / 2,
             "preamble", file);
  return preamble;
}

std::uint64_t index_offset(const Framing& framing) {
  return sizeof(Preamble) + framing.data().offset;
}

}  // namespace

bool looks_packed(std::string_view start) {
  if (start.starts_with(magic)) return true;
  if (start.size() < sizeof(Preamble)) return false;
  // The preamble's checksum still identifies a file whose magic is damaged.
  Preamble preamble;
  std::memcpy(&preamble, start.data(), sizeof preamble);
  magic.copy(preamble.mark.data(), magic.size());
  return crc_of(preamble) == preamble.own_crc;
}

std::uint64_t packed_front_size(const Framing& framing) {
  return align_up(index_offset(framing) + framing.index_size(), frame_alignment);
}

Front parse_packed_front(std::string_view start, const ReadExtent& read, std::uint64_t file_size,
                         std::string_view file, const Poll& poll) {
  const Preamble preamble = parse_preamble(start, file_size, file);
  check_room(sizeof preamble + preamble.header_size, file_size, file);
  Front front{read({sizeof preamble, preamble.header_size})};
  const std::string_view json = std::string_view(front.text).substr(length_prefix_size);
  std::uint64_t length = 0;
  std::memcpy(&length, front.text.data(), sizeof length);
  check_part(crc_of(front.text) == preamble.header_crc && length == json.size(), "header", file);
  front.header = parse_header(json, preamble.data_size, file, poll);

  Framing framing(front.text.size());
  for (const StoredTensor& tensor : front.header.tensors) framing.add(tensor.info);
  const std::uint64_t end = packed_front_size(framing);
  check_room(end, file_size, file);
  // `Frames` keeps the index, and the offset of each frame.
  detail::check_host_memory(file, framing.index_size() + framing.count() * sizeof(std::uint64_t));
  std::string index = read({index_offset(framing), end - index_offset(framing)});
  check_part(crc_of(index) == preamble.index_crc, "index", file);
  front.frames =
      std::make_unique<Frames>(std::string(file), static_cast<Codec>(preamble.codec),
                               std::move(framing), std::move(index), Extent{end, file_size - end});
  return front;
}

std::string packed_front(Codec codec, const Framing& framing, std::string_view header,
                         std::string index) {
  index.resize(packed_front_size(framing) - index_offset(framing));
  Preamble preamble{.codec = static_cast<std::uint32_t>(codec),
                    .data_size = framing.data().size,
                    .header_size = static_cast<std::uint32_t>(header.size()),
                    .header_crc = crc_of(header),
                    .index_crc = crc_of(index)};
  magic.copy(preamble.mark.data(), magic.size());
  preamble.own_crc = crc_of(preamble);
  return std::string(preamble.text()).append(header).append(index);
}

}  // namespace headrace
