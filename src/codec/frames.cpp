#include "codec/frames.hpp"

#include <algorithm>

#include "codec/gdeflate.hpp"
#include "util/error.hpp"

namespace headrace::codec {

Frames::Frames(std::string file, Framing framing, std::string index, Extent stored)
    : file_(std::move(file)),
      framing_(std::move(framing)),
      index_(std::move(index)),
      bounds_(framing_.count() + 1, stored.offset) {
  std::size_t frame = 0;
  framing_.for_each_frame([&](const Framing::FrameLayout& position) {
    const std::uint64_t size =
        Framing::read_entry(index_, position).stored_size(position.plain.size);
    if (size > max_stored_size(position.plain.size)) {
      fail(ErrorKind::format, "{}: its index gives {} bytes to a frame of {} that holds only {}",
           file_, size, framing_.name_tensors(frame), position.plain.size);
    }
    bounds_[frame + 1] = bounds_[frame] + size;
    ++frame;
  });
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

void Frames::require_decoder() const {
  if (codec() == Codec::gdeflate) require_gdeflate(file_);
}

Extent Frames::plain(std::size_t first, std::size_t last) const {
  const std::uint64_t begin = framing_.layout(first).plain.offset;
  return {begin, framing_.layout(last).plain.end() - begin};
}

Extent Frames::stored(std::size_t first, std::size_t last) const {
  return {bounds_[first], bounds_[last + 1] - bounds_[first]};
}

std::size_t Frames::last_stored_by(std::size_t first, std::size_t last,
                                   std::uint64_t offset) const {
  const auto ends = std::span(bounds_).subspan(first + 2, last - first);
  return first + static_cast<std::size_t>(std::ranges::upper_bound(ends, offset) - ends.begin());
}

FrameEntry Frames::entry(std::size_t frame) const {
  return Framing::read_entry(index_, framing_.layout(frame));
}

void Frames::check(std::size_t frame, Verdict verdict) const {
  if (verdict == Verdict::sound) return;
  const bool is_checksum = verdict == Verdict::wrong_checksum;
  const Extent place = stored(frame, frame);
  fail(is_checksum ? ErrorKind::checksum : ErrorKind::format,
       "{}: {} is damaged: the {} bytes at offset {} {}; restore the file from a copy", file_,
       framing_.name_tensors(frame), place.size, place.offset,
       is_checksum ? "do not match their checksum" : "cannot be decoded");
}

}  // namespace headrace::codec
