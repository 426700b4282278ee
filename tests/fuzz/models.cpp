// Files of tensors. Their checksums are mended first, or no mutation would get past them. What the
// parser accepts is then really loaded.
#include <cstring>

#include "crc32c.hpp"
#include "fuzz.hpp"
#include "headrace/load.hpp"
#include "index.hpp"
#include "manifest.hpp"
#include "npy.hpp"
#include "packed.hpp"
#include "seal.hpp"
#include "sniff.hpp"

namespace headrace::fuzz {
namespace {

std::string resealed(std::string_view input, std::uint64_t end) {
  constexpr std::size_t digits = 8;
  const std::string_view key = blank_seal.substr(0, blank_seal.size() - digits - 1);
  std::string text(input.substr(0, end));
  const std::size_t at = text.find(key);
  if (at == std::string::npos || text.size() - at < blank_seal.size()) return std::string(input);
  text.replace(at, blank_seal.size(), blank_seal);
  seal(text);
  return text.append(input.substr(text.size()));
}

void check_load(std::string_view file, const Header& header, std::string_view data) {
  const Loaded loaded = load(MemoryFile(file).path(), {.device = DeviceId()});
  insist(loaded.tensors.size() == header.tensors.size(), "every tensor is loaded");
  for (const auto& [info, begin, end] : header.tensors) {
    const Region& memory = loaded.tensors.at(info.name).memory;
    insist(std::string_view(reinterpret_cast<const char*>(memory.data), info.bytes()) ==
               data.substr(begin, end - begin),
           "a tensor has the file's bytes");
  }
}

// Its places are those of docs/formats.md.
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

  Front parse() {
    try {
      return parse_as_it_is();
    } catch (const Error&) {
      put_crc(32, last_read_);  // the index, if it came so far
      put_crc(36, {0, 36});
      return parse_as_it_is();
    }
  }

  /// After `parse`.
  void mend(const Frames& frames) {
    const auto entries = std::span(bytes_).subspan(last_read_.offset, last_read_.size);
    for (std::size_t frame = 0; frame < frames.framing().count(); ++frame) {
      FrameEntry entry = frames.entry(frame);
      entry.crc = crc32c(part(frames.stored(frame, frame)));
      Framing::write_entry(entries, frames.framing().cut(frame), entry);
    }
  }

  std::span<const std::byte> part(Extent extent) const {
    return std::as_bytes(std::span(std::string_view(bytes_).substr(extent.offset, extent.size)));
  }

 private:
  static constexpr std::size_t preamble_size = 40;

  Front parse_as_it_is() {
    const auto read = [this](Extent extent) { return reader_of(bytes_)(last_read_ = extent); };
    return parse_front(read, bytes_.size(), "input", nullptr);
  }

  void put_crc(std::size_t place, Extent of) {
    if (bytes_.size() < preamble_size) return;
    const std::uint32_t crc = crc32c(part(of));
    std::memcpy(&bytes_[place], &crc, sizeof crc);
  }

  std::string bytes_;
  Extent last_read_;
};

}  // namespace

void safetensors(std::string_view input) {
  if (looks_packed(input)) return packed(input);
  const Front front = parse_front(reader_of(input), input.size(), "input", nullptr);
  check_load(resealed(input, front.text.size()), front.header, input.substr(front.text.size()));
}

void packed(std::string_view input) {
  if (!looks_packed(input)) return safetensors(input);
  PackedFile file(input);
  file.mend(*file.parse().frames);
  const Front front = file.parse();
  const Frames& frames = *front.frames;
  frames.require_decoder();
  const Extent data = frames.framing().data();
  std::string plain(data.size, '\0');
  for (std::size_t frame = 0; frame < frames.framing().count(); ++frame) {
    const Extent place = frames.plain(frame, frame);
    frames.decode(
        frame, file.part(frames.stored(frame, frame)),
        std::as_writable_bytes(std::span(plain)).subspan(place.offset - data.offset, place.size));
  }
  check_load(file.bytes(), front.header, plain);
}

void index(std::string_view input) {
  const ShardIndex shards = parse_index(input, "input");
  for (const auto& [shard, names] : shards) {
    const auto path = (std::filesystem::path("/folder/") / shard).lexically_normal();
    insist(path.string().starts_with("/folder/"), "a shard lies in the index's folder");
  }
  insist(parse_index(index_text(shards, 0), "again") == shards, "an index reads back the same");
}

void manifest(std::string_view input) {
  const std::string text =
      manifest_text(parse_manifest(resealed(input, input.size()), "input"), "input");
  insist(manifest_text(parse_manifest(text, "again"), "again") == text,
         "a manifest reads back the same");
}

void npy(std::string_view input) {
  const NpyArray array =
      parse_npy(input.substr(0, sniff_size), reader_of(input), input.size(), "input");
  insist(array.data_start + array.info.bytes() == input.size(), "the array fills the file");
}

}  // namespace headrace::fuzz
