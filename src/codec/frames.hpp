#pragma once

#include <string>
#include <vector>

#include "framing.hpp"
#include "headrace/error.hpp"

namespace headrace {

/// The frames of one packed file: where each is stored, and how. Any thread may use it.
class Frames {
 public:
  /// `stored` is all of the file that follows the index. Throws unless the frames fill it exactly.
  Frames(std::string file, Codec codec, Framing framing, std::string index, Extent stored);

  const Framing& framing() const { return framing_; }
  Codec codec() const { return codec_; }
  /// Throws unless this node can decode them.
  void require_decoder() const;

  /// These two are of the frames from `first` to `last`, inclusive.
  Extent plain(std::size_t first, std::size_t last) const;
  Extent stored(std::size_t first, std::size_t last) const;

  FrameEntry entry(std::size_t frame) const;
  /// Throws unless that is the CRC32C of its stored bytes. No decoder may see them before.
  void check(std::size_t frame, std::uint32_t crc) const;
  /// Checks and decodes one, or throws. The two may overlap.
  void decode(std::size_t frame, std::span<const std::byte> stored,
              std::span<std::byte> plain) const;

 private:
  [[noreturn]] void fail_damaged(ErrorKind kind, std::size_t frame, std::string_view how) const;

  std::string file_;
  Codec codec_;
  Framing framing_;
  std::string index_;
  std::vector<std::uint64_t> bounds_;  // a frame is stored between two of these
};

}  // namespace headrace
