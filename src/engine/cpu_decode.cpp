#include "engine/cpu_decode.hpp"

#include <algorithm>

namespace headrace::engine {
namespace {

constexpr std::uint64_t cache_line = 64;

// The target address of each frame. Empty unless every frame lies whole in a piece that is a plain
// copy.
std::vector<std::byte*> targets_of(const Chunk& chunk) {
  const auto& [frames, first, last] = *chunk.frames;
  std::vector<std::byte*> targets;
  auto piece = chunk.pieces.begin();
  for (std::size_t frame = first; frame <= last; ++frame) {
    const Extent plain = frames->plain(frame, frame);
    if (piece->end() <= plain.offset) ++piece;
    const bool is_whole = piece->begin() <= plain.offset && plain.end() <= piece->end();
    if (!is_whole || !piece->is_copy() || piece->sums != nullptr) return {};
    targets.push_back(piece->first_target() + (plain.offset - piece->begin()));
  }
  return targets;
}

}  // namespace

// Frames are decoded to the end of the slot, last frame first. With this much to spare, no output
// overwrites the stored bytes of an earlier frame.
std::uint64_t room_to_decode(const codec::FrameRun& run, std::uint64_t alignment) {
  const std::uint64_t padding = (run.last - run.first + 1) * codec::frame_alignment;
  return run.plain().size + padding + 2 * alignment + cache_line;
}

std::optional<device::BufferView> decode_chunk(const Chunk& chunk, std::span<std::byte> slot,
                                               bool is_host) {
  const auto& [frames, first, last] = *chunk.frames;
  const Extent all = chunk.frames->plain();
  const device::BufferView read{slot, chunk.extents.front().offset};
  const device::BufferView decoded{
      slot.subspan(align_down(slot.size() - all.size, cache_line), all.size), all.offset};
  const auto targets = is_host ? targets_of(chunk) : std::vector<std::byte*>();
  for (std::size_t frame = last + 1; frame-- > first;) {
    const Extent stored = frames->stored(frame, frame);
    const Extent plain = frames->plain(frame, frame);
    frames->decode(frame, read.between(stored.offset, stored.end()),
                   targets.empty() ? decoded.between(plain.offset, plain.end())
                                   : std::span(targets[frame - first], plain.size));
  }
  return targets.empty() ? std::optional(decoded) : std::nullopt;
}

}  // namespace headrace::engine
