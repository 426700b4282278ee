// A *frame* holds up to 64 KiB of a packed file's tensors, and is coded independently of every
// other. *Plain* bytes are those of the unpacked file, and *stored* bytes those of the packed one.
// Any thread may call these functions.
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
/// Frames and their planes start on multiples of this, as a GPU's decoders need.
inline constexpr std::uint64_t frame_alignment = 8;

/// A frame's entry in the packed file's index.
struct FrameEntry {
  unsigned planes = 1;
  std::uint32_t crc = 0;  ///< Of the frame's stored bytes.
  /// The compressed size of each plane, or 0 for one that is stored as it is. If all are 0, the
  /// frame is *raw*: it is not split into planes either.
  std::array<std::uint16_t, max_planes> sizes{};

  bool is_raw() const { return sizes == decltype(sizes){}; }
  unsigned stored_planes() const { return is_raw() ? 1 : planes; }
  /// Where a plane lies within the stored frame, without padding. `plain` is the frame's plain
  /// size.
  Extent stored_plane(unsigned number, std::uint64_t plain) const;
  /// The frame's stored size, with padding.
  std::uint64_t stored_size(std::uint64_t plain) const;
};

/// The largest stored size of a frame, which is that of a raw one.
constexpr std::uint64_t max_stored_size(std::uint64_t plain) {
  return align_up(plain, frame_alignment);
}

/// `out` must have room for `max_stored_size`, and may overlap `plain`.
FrameEntry encode_frame(Codec codec, unsigned planes, std::span<const std::byte> plain,
                        std::byte* out);

/// Returns whether the frame could be decoded. `stored` has the entry's size, which must not exceed
/// `max_stored_size`, and may overlap `plain`. The caller must verify the checksum first.
bool decode_frame(Codec codec, const FrameEntry& entry, std::span<const std::byte> stored,
                  std::span<std::byte> plain);

}  // namespace headrace::codec
