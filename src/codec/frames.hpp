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
  Frames(std::string file, Framing framing, std::string index, Extent stored);

  const Framing& framing() const { return framing_; }
  Codec codec() const { return framing_.codec(); }
  /// Throws unless this process can decode the file's codec.
  void require_decoder() const;

  /// Where the frames from `first` to `last`, inclusive, lie in the unpacked and in the packed
  /// file.
  Extent plain(std::size_t first, std::size_t last) const;
  Extent stored(std::size_t first, std::size_t last) const;
  /// The last frame from `first` to `last` that ends by this offset of the packed file, or `first`.
  std::size_t last_stored_by(std::size_t first, std::size_t last, std::uint64_t offset) const;

  FrameEntry entry(std::size_t frame) const;
  /// Throws, naming the frame's tensors, unless a decoder found the frame sound.
  void check(std::size_t frame, Verdict verdict) const;
  /// Checks and decodes one frame, or throws. `stored` and `plain` may overlap.
  void decode(std::size_t frame, std::span<const std::byte> stored,
              std::span<std::byte> plain) const {
    check(frame, decode_frame(codec(), entry(frame), stored, plain));
  }

 private:
  std::string file_;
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
