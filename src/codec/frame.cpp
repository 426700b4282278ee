#include "codec/frame.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "codec/compressor.hpp"
#include "util/crc32c.hpp"

namespace headrace::codec {
namespace {

using Bytes = std::span<const std::byte>;

// One thread's compressors and buffers, which are small enough to stay in a core's own cache.
class ThreadScratch {
 public:
  static ThreadScratch& of_thread() {
    thread_local ThreadScratch scratch;
    return scratch;
  }

  Compressor& compressor(Codec codec) {
    auto& made = compressors_.at(static_cast<std::size_t>(codec));
    if (!made) made = make_compressor(codec);
    return *made;
  }

  std::vector<std::byte> planes = std::vector<std::byte>(frame_size);
  std::vector<std::byte> stored = std::vector<std::byte>(frame_size);

 private:
  std::array<std::unique_ptr<Compressor>, codec_count> compressors_;
};

std::byte* put_padded(Bytes bytes, std::byte* out) {
  const std::uint64_t padded = align_up(bytes.size(), frame_alignment);
  std::memmove(out, bytes.data(), bytes.size());
  std::memset(out + bytes.size(), 0, padded - bytes.size());
  return out + padded;
}

bool overlap(Bytes a, Bytes b) {
  return std::less()(a.data(), b.data() + b.size()) && std::less()(b.data(), a.data() + a.size());
}

bool looks_random(Bytes plane) {
  const auto size = static_cast<std::uint32_t>(plane.size());
  if (!NoiseTest::applies(size)) return false;
  std::array<std::uint16_t, 256> seen{};
  std::uint32_t equal_pairs = 0;
  for (std::size_t i = 0; i < NoiseTest::samples; ++i)
    equal_pairs += seen.at(std::to_integer<std::size_t>(plane[i * NoiseTest::stride(size)]))++;
  return NoiseTest::is_noise(equal_pairs);
}

}  // namespace

FrameEntry encode_frame(Codec codec, unsigned planes, Bytes plain, std::byte* out) {
  ThreadScratch& scratch = ThreadScratch::of_thread();
  if (planes > 1) split_planes(plain, planes, scratch.planes.data());
  const Bytes split = planes > 1 ? scratch.planes : plain;
  const std::size_t size = plain.size() / planes;
  const Content content = planes > 1 ? Content::floats : Content::other;
  FrameEntry entry{planes};
  std::array<Bytes, max_planes> kept;
  for (unsigned k = 0; k < planes; ++k) {
    const Bytes plane = split.subspan(k * size, size);
    const auto room = std::span(scratch.stored).subspan(k * size, size);
    // Mantissas are nearly always noise. LZ4 looks only for repeats, and gives up soon by itself.
    // Zstandard may find repeats in evenly spread bytes that are not floats.
    const bool tests_noise = codec == Codec::ans || (codec == Codec::zstd && planes > 1);
    const std::size_t compressed = tests_noise && looks_random(plane)
                                       ? 0
                                       : scratch.compressor(codec).compress(plane, content, room);
    const bool gains =
        compressed > 0 && compressed <= max_compressed_size(static_cast<std::uint32_t>(size));
    if (gains) entry.sizes.at(k) = static_cast<std::uint16_t>(compressed);
    kept.at(k) = gains ? room.first(compressed) : plane;
  }
  std::byte* end = out;
  if (entry.stored_size(plain.size()) < plain.size()) {
    for (const Bytes plane : std::span(kept).first(planes)) end = put_padded(plane, end);
  } else {
    entry.sizes = {};
    end = put_padded(plain, out);
  }
  entry.crc = crc32c({out, end});
  return entry;
}

Verdict decode_frame(Codec codec, const FrameEntry& entry, Bytes stored,
                     std::span<std::byte> plain) {
  if (crc32c(stored) != entry.crc) return Verdict::wrong_checksum;
  if (entry.is_raw()) {
    std::memmove(plain.data(), stored.data(), plain.size());
    return Verdict::sound;
  }
  ThreadScratch& scratch = ThreadScratch::of_thread();
  if (overlap(stored, plain)) {
    std::ranges::copy(stored, scratch.stored.begin());
    stored = std::span(scratch.stored).first(stored.size());
  }
  const std::span<std::byte> split = entry.planes > 1 ? scratch.planes : plain;
  const std::size_t size = plain.size() / entry.planes;
  PlaneStarts starts{};
  for (unsigned k = 0; k < entry.planes; ++k) {
    const Extent place = entry.stored_plane(k, plain.size());
    const Bytes kept = stored.subspan(place.offset, place.size);
    const bool is_compressed = entry.sizes.at(k) > 0;
    const auto plane = split.subspan(k * size, size);
    if (is_compressed && !scratch.compressor(codec).decompress(kept, plane))
      return Verdict::undecodable;
    starts.at(k) = is_compressed ? plane.data() : kept.data();
  }
  if (entry.planes > 1) merge_planes(starts, entry.planes, plain);
  return Verdict::sound;
}

}  // namespace headrace::codec
