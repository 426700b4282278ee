// One frame of a packed file, which is coded without regard to any other. Any thread may call
// these.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "arithmetic.hpp"
#include "extent.hpp"
#include "headrace/codec.hpp"
#include "planes.hpp"

namespace headrace {

/// The most bytes of the original that a frame holds.
inline constexpr std::uint64_t frame_size = 64 * KiB;
/// Frames and their planes start on multiples of this, as a GPU's decoders need.
inline constexpr std::uint64_t frame_alignment = 8;

/// What the index says of a frame.
struct FrameEntry {
  unsigned planes = 1;
  std::uint32_t crc = 0;  ///< Of all that is stored.
  /// Of each plane when compressed, or 0 if it is not. If none is, the frame is not split either.
  std::array<std::uint16_t, most_planes> sizes{};

  bool is_raw() const { return sizes == decltype(sizes){}; }
  unsigned stored_planes() const { return is_raw() ? 1 : planes; }
  /// Within the frame, without its padding. `plain` is the size of what the frame holds.
  Extent stored_plane(unsigned number, std::uint64_t plain) const;
  /// With its padding.
  std::uint64_t stored_size(std::uint64_t plain) const;
};

/// The most that a frame may take, which is what it takes raw.
constexpr std::uint64_t most_stored_size(std::uint64_t plain) {
  return align_up(plain, frame_alignment);
}

/// `out` has room for the most, and may overlap `plain`.
FrameEntry encode_frame(Codec codec, unsigned planes, std::span<const std::byte> plain,
                        std::byte* out);

/// Whether it could be decoded. `stored` has the entry's size, which is at most the most, and may
/// overlap `plain`. Its checksum is the caller's to check first.
bool decode_frame(Codec codec, const FrameEntry& entry, std::span<const std::byte> stored,
                  std::span<std::byte> plain);

}  // namespace headrace
