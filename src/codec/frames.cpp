#include "frames.hpp"

#include <algorithm>

#include "compressor.hpp"
#include "fail.hpp"

namespace headrace {

Frames::Frames(std::string file, Codec codec, Framing framing, std::string index, Extent stored)
    : file_(std::move(file)),
      codec_(codec),
      framing_(std::move(framing)),
      index_(std::move(index)),
      bounds_(framing_.count() + 1, stored.offset) {
  for (std::size_t frame = 0; frame + 1 < bounds_.size(); ++frame) {
    const Framing::Cut cut = framing_.cut(frame);
    const std::uint64_t size = Framing::read_entry(index_, cut).stored_size(cut.plain.size);
    if (size > most_stored_size(cut.plain.size)) {
      fail(ErrorKind::format, "{}: its index gives {} bytes to a frame of {} that holds only {}",
           file_, size, framing_.name_tensors(frame), cut.plain.size);
    }
    bounds_[frame + 1] = bounds_[frame] + size;
  }
  const std::uint64_t end = bounds_.back();
  if (end < stored.end()) {
    fail(ErrorKind::format, "{}: has {} stray bytes after its last frame", file_,
         stored.end() - end);
  }
  if (end == stored.end()) return;
  const auto cut_short = std::ranges::upper_bound(bounds_, stored.end()) - bounds_.begin() - 1;
  fail(ErrorKind::format,
       "{}: is truncated, like a half-finished download: it ends in {}, and {} bytes are missing; "
       "download it again",
       file_, framing_.name_tensors(static_cast<std::size_t>(cut_short)), end - stored.end());
}

void Frames::require_decoder() const { require_codec(codec_, file_); }

Extent Frames::plain(std::size_t first, std::size_t last) const {
  const std::uint64_t begin = framing_.cut(first).plain.offset;
  return {begin, framing_.cut(last).plain.end() - begin};
}

Extent Frames::stored(std::size_t first, std::size_t last) const {
  return {bounds_[first], bounds_[last + 1] - bounds_[first]};
}

void Frames::decode(std::size_t frame, std::span<const std::byte> stored,
                    std::span<std::byte> plain) const {
  const FrameEntry entry = Framing::read_entry(index_, framing_.cut(frame));
  const FrameFault fault = decode_frame(codec_, entry, stored, plain);
  if (fault == FrameFault::none) return;
  const bool mismatches = fault == FrameFault::checksum;
  fail(mismatches ? ErrorKind::checksum : ErrorKind::format,
       "{}: {} is damaged: the {} bytes at offset {} {}; restore the file from a copy", file_,
       framing_.name_tensors(frame), stored.size(), bounds_[frame],
       mismatches ? "do not match their checksum" : "cannot be decoded");
}

}  // namespace headrace
