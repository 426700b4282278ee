#include "framing.hpp"

#include <algorithm>
#include <cstring>

#include "fail.hpp"
#include "text.hpp"

namespace headrace {
namespace {

// It holds the growth of any file, with the index and the padding, under 0.5%.
constexpr std::uint64_t least_bytes_for_own_frame = 8 * KiB;

constexpr std::uint64_t crc_size = sizeof FrameEntry::crc;

std::uint64_t entry_size(unsigned planes) { return crc_size + planes * sizeof(std::uint16_t); }
std::uint64_t frames_in(Extent plain) { return align_up(plain.size, frame_size) / frame_size; }

}  // namespace

void Framing::add(const TensorInfo& tensor) {
  const std::uint64_t bytes = tensor.bytes();
  if (bytes == 0) return;
  const unsigned planes = planes_of(tensor.dtype);
  const bool is_small = bytes < least_bytes_for_own_frame;
  if (!is_small || !last_is_shared_ || stretches_.back().plain.size + bytes > frame_size) {
    stretches_.push_back({{data_.end(), 0}, planes, count(), index_size()});
  }
  Stretch& last = stretches_.back();
  if (last.planes != planes) last.planes = 1;
  last.plain.size += bytes;
  last.names.push_back(tensor.name);
  last_is_shared_ = is_small;
  data_.size += bytes;
}

std::size_t Framing::count() const {
  if (stretches_.empty()) return 0;
  return stretches_.back().first_frame + frames_in(stretches_.back().plain);
}

std::uint64_t Framing::index_size() const {
  if (stretches_.empty()) return 0;
  const Stretch& last = stretches_.back();
  return last.entry_offset + frames_in(last.plain) * entry_size(last.planes);
}

const Framing::Stretch& Framing::stretch_of(std::size_t frame) const {
  return *(std::ranges::upper_bound(stretches_, frame, {}, &Stretch::first_frame) - 1);
}

Framing::Cut Framing::cut(std::size_t frame) const {
  const Stretch& stretch = stretch_of(frame);
  const std::uint64_t before = frame - stretch.first_frame;
  const std::uint64_t begin = stretch.plain.offset + before * frame_size;
  return {{begin, std::min(frame_size, stretch.plain.end() - begin)},
          stretch.planes,
          stretch.entry_offset + before * entry_size(stretch.planes)};
}

std::size_t Framing::frame_at(std::uint64_t offset) const {
  const auto begin_of = [](const Stretch& stretch) { return stretch.plain.offset; };
  const Stretch& stretch = *(std::ranges::upper_bound(stretches_, offset, {}, begin_of) - 1);
  return stretch.first_frame + (offset - stretch.plain.offset) / frame_size;
}

std::string Framing::name_tensors(std::size_t frame) const {
  const auto& names = stretch_of(frame).names;
  return names.size() == 1 ? "tensor " + quote(names[0])
                           : "one of the tensors " + format_names(names);
}

FrameEntry Framing::read_entry(std::span<const char> index, const Cut& cut) {
  const auto bytes = index.subspan(cut.entry_offset, entry_size(cut.planes));
  FrameEntry entry{cut.planes};
  std::memcpy(&entry.crc, bytes.data(), crc_size);
  std::memcpy(entry.sizes.data(), &bytes[crc_size], bytes.size() - crc_size);
  return entry;
}

void Framing::write_entry(std::span<char> index, const Cut& cut, const FrameEntry& entry) {
  const auto bytes = index.subspan(cut.entry_offset, entry_size(cut.planes));
  std::memcpy(bytes.data(), &entry.crc, crc_size);
  std::memcpy(&bytes[crc_size], entry.sizes.data(), bytes.size() - crc_size);
}

}  // namespace headrace
