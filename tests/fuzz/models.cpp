// Files of tensors. Their checksums are repaired first, or no mutation would get past them. What
// the parser accepts is then really loaded.
#include <cstring>

#include "format/digest.hpp"
#include "format/manifest.hpp"
#include "format/npy/npy.hpp"
#include "format/packed/packed.hpp"
#include "format/shard_index.hpp"
#include "format/sniff.hpp"
#include "fuzz.hpp"
#include "headrace/load.hpp"
#include "util/crc32c.hpp"

namespace headrace::fuzz {
namespace {

std::string with_new_digest(std::string_view input, std::uint64_t end) {
  constexpr std::size_t digits = 8;
  const std::string_view key =
      format::blank_digest.substr(0, format::blank_digest.size() - digits - 1);
  std::string text(input.substr(0, end));
  const std::size_t at = text.find(key);
  if (at == std::string::npos || text.size() - at < format::blank_digest.size())
    return std::string(input);
  text.replace(at, format::blank_digest.size(), format::blank_digest);
  format::write_digest(text);
  return text.append(input.substr(text.size()));
}

void check_load(std::string_view file, const format::safetensors::Header& header,
                std::string_view data) {
  const Loaded loaded = load(MemoryFile(file).path(), {.device = DeviceId()});
  insist(loaded.tensors.size() == header.tensors.size(), "every tensor is loaded");
  for (const auto& [info, begin, end] : header.tensors) {
    const Region& memory = loaded.tensors.at(info.name).memory;
    insist(std::string_view(reinterpret_cast<const char*>(memory.data), info.bytes()) ==
               data.substr(begin, end - begin),
           "a tensor has the file's bytes");
  }
}

// A packed file whose checksums are repaired. The offsets are those of docs/formats.md.
class PackedFile {
 public:
  explicit PackedFile(std::string_view input) : bytes_(input) {
    if (bytes_.size() < preamble_size) return;
    std::uint32_t header_size = 0;
    std::memcpy(&header_size, &bytes_[24], sizeof header_size);
    put_crc(28, {preamble_size, header_size});
    put_crc(36, {0, 36});
  }

  const std::string& bytes() const { return bytes_; }

  format::safetensors::FileHeader parse() {
    try {
      return parse_as_it_is();
    } catch (const Error&) {
      put_crc(32, last_read_);  // the index, if it came so far
      put_crc(36, {0, 36});
      return parse_as_it_is();
    }
  }

  /// Repairs each frame's checksum. Call it after `parse`.
  void repair_frames(const codec::Frames& frames) {
    const auto entries = std::span(bytes_).subspan(last_read_.offset, last_read_.size);
    for (std::size_t frame = 0; frame < frames.framing().count(); ++frame) {
      codec::FrameEntry entry = frames.entry(frame);
      entry.crc = crc32c(bytes_at(frames.stored(frame, frame)));
      codec::Framing::write_entry(entries, frames.framing().layout(frame), entry);
    }
  }

  std::span<const std::byte> bytes_at(Extent extent) const {
    return std::as_bytes(std::span(std::string_view(bytes_).substr(extent.offset, extent.size)));
  }

 private:
  static constexpr std::size_t preamble_size = 40;

  format::safetensors::FileHeader parse_as_it_is() {
    format::FileProbe probe = input_probe(bytes_);
    probe.read = [this](Extent extent) { return reader_of(bytes_)(last_read_ = extent); };
    return format::packed::parse_file_header(probe);
  }

  void put_crc(std::size_t place, Extent of) {
    if (bytes_.size() < preamble_size) return;
    const std::uint32_t crc = crc32c(bytes_at(of));
    std::memcpy(&bytes_[place], &crc, sizeof crc);
  }

  std::string bytes_;
  Extent last_read_;
};

}  // namespace

void safetensors(std::string_view input) {
  if (format::packed::looks_packed(input)) return packed(input);
  const format::safetensors::FileHeader parsed =
      format::packed::parse_file_header(input_probe(input));
  check_load(with_new_digest(input, parsed.text.size()), parsed.header,
             input.substr(parsed.text.size()));
}

void packed(std::string_view input) {
  if (!format::packed::looks_packed(input)) return safetensors(input);
  PackedFile file(input);
  file.repair_frames(*file.parse().frames);
  const format::safetensors::FileHeader parsed = file.parse();
  const codec::Frames& frames = *parsed.frames;
  frames.require_decoder();
  const Extent data = frames.framing().data();
  std::string plain(data.size, '\0');
  for (std::size_t frame = 0; frame < frames.framing().count(); ++frame) {
    const Extent place = frames.plain(frame, frame);
    frames.decode(
        frame, file.bytes_at(frames.stored(frame, frame)),
        std::as_writable_bytes(std::span(plain)).subspan(place.offset - data.offset, place.size));
  }
  check_load(file.bytes(), parsed.header, plain);
}

void index(std::string_view input) {
  const format::ShardIndex shards = format::parse_index(input, "input");
  for (const auto& [shard, names] : shards) {
    const auto path = (std::filesystem::path("/folder/") / shard).lexically_normal();
    insist(path.string().starts_with("/folder/"), "a shard lies in the index's folder");
  }
  insist(format::parse_index(format::index_text(shards, 0), "again") == shards,
         "an index reads back the same");
}

void manifest(std::string_view input) {
  const std::string text = format::manifest_text(
      format::parse_manifest(with_new_digest(input, input.size()), "input"), "input");
  insist(format::manifest_text(format::parse_manifest(text, "again"), "again") == text,
         "a manifest reads back the same");
}

void npy(std::string_view input) {
  const format::IndexEntry array =
      format::npy::npy_format.parse(input_probe(input), false).entries.at(0);
  insist(array.offset + array.info.bytes() == input.size(), "the array fills the file");
}

}  // namespace headrace::fuzz
