// Frames of the codec `ans` that a GPU decodes or encodes. codec/frame.hpp defines frames.
#pragma once

#include <span>

#include "codec/frame.hpp"

namespace headrace::device {

/// One frame. Its offsets count from the start of the plain and of the stored bytes of its run.
struct CodedFrame {
  std::uint64_t plain_offset = 0;
  std::uint64_t stored_offset = 0;  ///< Only for decoding.
  std::uint32_t plain_size = 0;
  codec::FrameEntry entry;  ///< An encoder is given the planes, and fills in the rest.
  codec::Verdict verdict = codec::Verdict::sound;  ///< A decoder fills it in.
};

/// Neighbouring frames. The device fills them in by the time that its work ends, and they must live
/// until then.
struct FrameList {
  Extent plain;  ///< In the unpacked file.
  std::span<CodedFrame> frames;
};

/// The decoder's scratch is divided among this many streams, so that the GPU decodes one batch
/// while it receives the next.
inline constexpr unsigned decode_lanes = 3;
/// The alignment of each buffer within a scratch.
inline constexpr std::uint64_t scratch_alignment = 256;

/// The most plain bytes that one call may decode with this much scratch. Frames take no more room
/// stored than plain, but for their padding, which is under 1/256.
constexpr std::uint64_t max_decoded_size(std::uint64_t scratch) {
  const std::uint64_t half = align_down(scratch / decode_lanes / 2, scratch_alignment);
  return half < 2 * codec::frame_size ? 0 : half - half / 256 - scratch_alignment;
}

/// The most frames that one call may encode.
inline constexpr std::size_t max_encoded_frames = 1024;

/// The device memory of one call to encode. Calls run in order, so they may share all but `stored`.
struct EncodeBuffers {
  /// What `work` needs beyond the size of `plain`.
  static constexpr std::uint64_t work_extra = max_encoded_frames * sizeof(std::uint32_t);

  std::span<std::byte> plain;  ///< Holds at least the plain bytes.
  std::span<std::byte> work;
  std::span<std::byte> stored;  ///< Gets the frames, end to end. It has room for raw ones.
};

}  // namespace headrace::device
