// A *frame* holds up to 64 KiB of a packed file's tensors, and is coded independently of every
// other. *Plain* bytes are those of the unpacked file, and *stored* bytes those of the packed one.
// Any thread may call these functions, and a GPU those that are constexpr.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "codec/planes.hpp"
#include "headrace/codec.hpp"
#include "util/arithmetic.hpp"
#include "util/extent.hpp"

namespace headrace::codec {

/// The most plain bytes in a frame.
inline constexpr std::uint64_t frame_size = 64 * KiB;
/// Frames and their planes start on multiples of this.
inline constexpr std::uint64_t frame_alignment = 8;

/// A frame's entry in the packed file's index.
struct FrameEntry {
  unsigned planes = 1;
  std::uint32_t crc = 0;  ///< Of the frame's stored bytes.
  /// The compressed size of each plane, or 0 for one that is stored as it is. If all are 0, the
  /// frame is *raw*: it is not split into planes either.
  std::array<std::uint16_t, max_planes> sizes{};

  constexpr bool is_raw() const {
    unsigned any = 0;
    for (const std::uint16_t size : sizes) any |= size;
    return any == 0;
  }
  constexpr unsigned stored_planes() const { return is_raw() ? 1 : planes; }
  /// Where a plane lies within the stored frame, without padding. `plain` is the frame's plain
  /// size.
  constexpr Extent stored_plane(unsigned number, std::uint64_t plain) const {
    const std::uint64_t whole = static_cast<std::uint32_t>(plain) / stored_planes();
    Extent plane;
    for (unsigned k = 0; k <= number; ++k)
      plane = {align_up(plane.end(), frame_alignment), sizes[k] == 0 ? whole : sizes[k]};
    return plane;
  }
  /// The frame's stored size, with padding.
  constexpr std::uint64_t stored_size(std::uint64_t plain) const {
    return align_up(stored_plane(stored_planes() - 1, plain).end(), frame_alignment);
  }
};

/// What a decoder found a frame to be.
enum class Verdict : std::uint8_t { sound, wrong_checksum, undecodable };

/// An encoder does not try a plane whose evenly spaced samples look like noise.
struct NoiseTest {
  static constexpr std::uint32_t samples = 1024;

  static constexpr bool applies(std::uint32_t plane) { return plane >= 8 * samples; }
  static constexpr std::uint32_t stride(std::uint32_t plane) { return (plane / samples - 1) | 1U; }
  /// No entropy code saves 1/32 if two samples are equal less than 7/6 times as often as by chance.
  static constexpr bool is_noise(std::uint32_t equal_pairs) {
    return equal_pairs < samples * (samples - 1) / 2 / 256 * 7 / 6;
  }
};

/// The largest compressed size that is kept. A smaller gain is not worth the time to decode it.
constexpr std::uint32_t max_compressed_size(std::uint32_t plane) { return plane - plane / 32 - 1; }

/// The largest stored size of a frame, which is that of a raw one.
constexpr std::uint64_t max_stored_size(std::uint64_t plain) {
  return align_up(plain, frame_alignment);
}

/// `out` must have room for `max_stored_size`, and may overlap `plain`.
FrameEntry encode_frame(Codec codec, unsigned planes, std::span<const std::byte> plain,
                        std::byte* out);

/// Verifies the checksum first. `stored` has the entry's size, which must not exceed
/// `max_stored_size`, and may overlap `plain`.
Verdict decode_frame(Codec codec, const FrameEntry& entry, std::span<const std::byte> stored,
                     std::span<std::byte> plain);

}  // namespace headrace::codec
