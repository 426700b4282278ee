#pragma once

#include <string>
#include <vector>

#include "codec/framing.hpp"
#include "headrace/error.hpp"

namespace headrace::codec {

/// The index of one packed file: where each frame is stored, and how. Thread-safe.
class Frames {
 public:
  /// `stored` is all of the file that follows the index. Throws unless the frames fill it exactly.
  Frames(std::string file, Codec codec, Framing framing, std::string index, Extent stored);

  const Framing& framing() const { return framing_; }
  Codec codec() const { return codec_; }
  /// Throws unless this node has the file's codec.
  void require_decoder() const;

  /// Where the frames from `first` to `last`, inclusive, lie in the unpacked and in the packed
  /// file.
  Extent plain(std::size_t first, std::size_t last) const;
  Extent stored(std::size_t first, std::size_t last) const;

  FrameEntry entry(std::size_t frame) const;
  /// Throws unless `crc` is the frame's checksum. No decoder may see a frame before this check.
  void check(std::size_t frame, std::uint32_t crc) const;
  /// Checks and decodes one frame, or throws. `stored` and `plain` may overlap.
  void decode(std::size_t frame, std::span<const std::byte> stored,
              std::span<std::byte> plain) const;

 private:
  [[noreturn]] void fail_damaged(ErrorKind kind, std::size_t frame, std::string_view how) const;

  std::string file_;
  Codec codec_;
  Framing framing_;
  std::string index_;
  std::vector<std::uint64_t> bounds_;  // frame i is stored from bounds_[i] to bounds_[i + 1]
};

/// Neighbouring frames of a packed file, from `first` to `last` inclusive.
struct FrameRun {
  const Frames* frames = nullptr;
  std::size_t first = 0;
  std::size_t last = 0;

  Extent plain() const { return frames->plain(first, last); }
  Extent stored() const { return frames->stored(first, last); }
};

}  // namespace headrace::codec
