#include "codec/framing.hpp"

#include <algorithm>
#include <cstring>

#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::codec {
namespace {

constexpr std::uint64_t crc_size = sizeof FrameEntry::crc;

std::uint64_t entry_size(unsigned planes) { return crc_size + planes * sizeof(std::uint16_t); }
std::uint64_t frames_in(Extent plain) { return align_up(plain.size, frame_size) / frame_size; }

}  // namespace

void Framing::add(const TensorInfo& tensor) {
  const std::uint64_t bytes = tensor.bytes();
  if (bytes == 0) return;
  const unsigned planes = planes_of(tensor.dtype, codec_);
  const bool is_small = bytes < min_bytes_for_own_frames;
  if (!is_small || !last_is_shared_ || groups_.back().plain.size + bytes > frame_size) {
    groups_.push_back({{data_.end(), 0}, planes, count(), index_size()});
  }
  TensorGroup& last = groups_.back();
  if (last.planes != planes) last.planes = 1;
  last.plain.size += bytes;
  last.names.push_back(tensor.name);
  last_is_shared_ = is_small;
  data_.size += bytes;
}

std::size_t Framing::count() const {
  if (groups_.empty()) return 0;
  return groups_.back().first_frame + frames_in(groups_.back().plain);
}

std::uint64_t Framing::index_size() const {
  if (groups_.empty()) return 0;
  const TensorGroup& last = groups_.back();
  return last.entry_offset + frames_in(last.plain) * entry_size(last.planes);
}

const Framing::TensorGroup& Framing::group_of(std::size_t frame) const {
  return *(std::ranges::upper_bound(groups_, frame, {}, &TensorGroup::first_frame) - 1);
}

Framing::FrameLayout Framing::TensorGroup::layout(std::uint64_t before) const {
  const std::uint64_t begin = plain.offset + before * frame_size;
  return {{begin, std::min(frame_size, plain.end() - begin)},
          planes,
          entry_offset + before * entry_size(planes)};
}

Framing::FrameLayout Framing::layout(std::size_t frame) const {
  const TensorGroup& group = group_of(frame);
  return group.layout(frame - group.first_frame);
}

std::size_t Framing::frame_at(std::uint64_t offset) const {
  const auto begin_of = [](const TensorGroup& group) { return group.plain.offset; };
  const TensorGroup& group = *(std::ranges::upper_bound(groups_, offset, {}, begin_of) - 1);
  return group.first_frame + (offset - group.plain.offset) / frame_size;
}

std::string Framing::name_tensors(std::size_t frame) const {
  const auto& names = group_of(frame).names;
  return names.size() == 1 ? "tensor " + quote(names[0])
                           : "one of the tensors " + format_names(names);
}

FrameEntry Framing::read_entry(std::span<const char> index, const FrameLayout& position) {
  const auto bytes = index.subspan(position.entry_offset, entry_size(position.planes));
  FrameEntry entry{position.planes};
  std::memcpy(&entry.crc, bytes.data(), crc_size);
  // Opening a file reads every entry, and a copy of unknown length would take most of that time.
  for (std::size_t k = 0; k < max_planes; ++k) {
    if (k < position.planes)
      std::memcpy(&entry.sizes[k], &bytes[entry_size(static_cast<unsigned>(k))],
                  sizeof entry.sizes[k]);
  }
  return entry;
}

void Framing::write_entry(std::span<char> index, const FrameLayout& position,
                          const FrameEntry& entry) {
  const auto bytes = index.subspan(position.entry_offset, entry_size(position.planes));
  std::memcpy(bytes.data(), &entry.crc, crc_size);
  std::memcpy(&bytes[crc_size], entry.sizes.data(), bytes.size() - crc_size);
}

}  // namespace headrace::codec
