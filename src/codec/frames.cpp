#include "codec/frames.hpp"

#include <algorithm>

#include "codec/compressor.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::codec {

Frames::Frames(std::string file, Codec codec, Framing framing, std::string index, Extent stored)
    : file_(std::move(file)),
      codec_(codec),
      framing_(std::move(framing)),
      index_(std::move(index)),
      bounds_(framing_.count() + 1, stored.offset) {
  for (std::size_t frame = 0; frame + 1 < bounds_.size(); ++frame) {
    const Framing::FrameLayout position = framing_.layout(frame);
    const std::uint64_t size =
        Framing::read_entry(index_, position).stored_size(position.plain.size);
    if (size > max_stored_size(position.plain.size)) {
      fail(ErrorKind::format, "{}: its index gives {} bytes to a frame of {} that holds only {}",
           file_, size, framing_.name_tensors(frame), position.plain.size);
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
  const std::uint64_t begin = framing_.layout(first).plain.offset;
  return {begin, framing_.layout(last).plain.end() - begin};
}

Extent Frames::stored(std::size_t first, std::size_t last) const {
  return {bounds_[first], bounds_[last + 1] - bounds_[first]};
}

FrameEntry Frames::entry(std::size_t frame) const {
  return Framing::read_entry(index_, framing_.layout(frame));
}

void Frames::check(std::size_t frame, std::uint32_t crc) const {
  if (crc != entry(frame).crc)
    fail_damaged(ErrorKind::checksum, frame, "do not match their checksum");
}

void Frames::decode(std::size_t frame, std::span<const std::byte> stored,
                    std::span<std::byte> plain) const {
  check(frame, crc32c(stored));
  if (!decode_frame(codec_, entry(frame), stored, plain))
    fail_damaged(ErrorKind::format, frame, "cannot be decoded");
}

void Frames::fail_damaged(ErrorKind kind, std::size_t frame, std::string_view how) const {
  const Extent place = stored(frame, frame);
  fail(kind, "{}: {} is damaged: the {} bytes at offset {} {}; restore the file from a copy", file_,
       framing_.name_tensors(frame), place.size, place.offset, how);
}

}  // namespace headrace::codec
