#include "device/decode_batch.hpp"

#include <algorithm>
#include <utility>

namespace headrace::device {
namespace {

std::uint64_t room_for(std::uint64_t bytes) { return align_up(bytes, DecodeBatch::alignment); }

// The pieces that have bytes in this range of the unpacked file.
std::span<const Piece> pieces_in(std::span<const Piece> pieces, Extent plain) {
  return {std::ranges::upper_bound(pieces, plain.offset, {}, &Piece::end),
          std::ranges::lower_bound(pieces, plain.end(), {}, &Piece::begin)};
}

Extent overlap_of(const Piece& piece, Extent plain) {
  const std::uint64_t begin = std::max(piece.begin(), plain.offset);
  return {begin, std::min(piece.end(), plain.end()) - begin};
}

// A plain copy has no dtype, so its elements are taken to have one byte in each plane.
Element element_of(const Piece& piece, unsigned planes) {
  const auto width = static_cast<std::uint8_t>(planes);
  return piece.is_copy() ? Element{.from_width = width, .to_width = width}
                         : piece.transform.element();
}

bool can_fuse(const Piece& piece, Extent plain, unsigned planes) {
  if (piece.transform.layout) return false;
  const unsigned width = element_of(piece, planes).from_width;
  const Extent overlap = overlap_of(piece, plain);
  return (planes == 1 || planes == width) && (overlap.offset - plain.offset) % width == 0 &&
         overlap.size % width == 0;
}

MergeRun run_for(const Piece& piece, Extent plain, MergeRun run) {
  const Extent overlap = overlap_of(piece, plain);
  run.element = element_of(piece, run.plane_count);
  run.overflow = piece.transform.overflow;
  for (const std::byte*& start : std::span(run.planes).first(run.plane_count))
    start += (overlap.offset - plain.offset) / run.plane_count;
  const std::uint64_t before = overlap.offset - piece.begin();
  run.target = piece.first_target() + before * run.element.to_width / run.element.from_width;
  run.count = static_cast<std::uint32_t>(overlap.size / run.element.from_width);
  return run;
}

std::span<std::byte> take(std::span<std::byte>& room, std::uint64_t bytes) {
  return std::exchange(room, room.subspan(room_for(bytes))).first(bytes);
}

// Appends the frame's compressed planes to `planes`. Returns a run in which only the planes are
// set.
MergeRun add_planes(std::vector<DecodeBatch::Plane>& planes, std::span<std::byte>& room,
                    const codec::FrameEntry& entry, std::uint64_t plain, const std::byte* stored) {
  MergeRun run{.plane_count = entry.stored_planes()};
  for (unsigned k = 0; k < run.plane_count; ++k) {
    const Extent place = entry.stored_plane(k, plain);
    run.planes[k] = stored + place.offset;
    if (entry.sizes.at(k) == 0) continue;
    planes.push_back({{run.planes[k], place.size}, take(room, plain / entry.planes)});
    run.planes[k] = planes.back().plain.data();
  }
  return run;
}

}  // namespace

DecodeRequest::DecodeRequest(const codec::FrameRun& frame_run, std::vector<Piece> target_pieces)
    : run(frame_run), pieces(std::move(target_pieces)), demand{room_for(run.stored().size)} {
  for (std::size_t frame = run.first; frame <= run.last; ++frame) {
    const Extent plain = run.frames->plain(frame, frame);
    const codec::FrameEntry& entry = entries.emplace_back(run.frames->entry(frame));
    const std::uint64_t plane = plain.size / entry.planes;
    for (const std::uint16_t compressed : entry.sizes) {
      if (compressed > 0) demand = demand + DecodeDemand{room_for(plane), 1, plane};
    }
    for (const Piece& piece : pieces_in(pieces, plain)) {
      is_fused = is_fused && can_fuse(piece, plain, entry.stored_planes());
      ++demand.runs;
    }
  }
  if (is_fused) return;
  demand.memory += room_for(run.plain().size);
  demand.runs = entries.size();
}

void DecodeBatch::add(const DecodeRequest& request, std::span<std::byte> room) {
  const auto& [frames, first, last] = request.run;
  const Extent all = request.run.plain();
  const std::byte* stored = take(room, request.run.stored().size).data();
  ++chunks;
  demand = demand + request.demand;

  std::span<const Piece> pieces = request.pieces;
  Piece whole{.origin = all.offset, .count = all.size};
  if (!request.is_fused) {
    const BufferView plain{take(room, all.size), all.offset, false, true};
    deliveries.push_back({plain, {pieces.begin(), pieces.end()}});
    whole.target = plain.bytes.data();
    pieces = {&whole, 1};
  }
  for (std::size_t frame = first; frame <= last; ++frame) {
    const Extent plain = frames->plain(frame, frame);
    const MergeRun split =
        add_planes(planes, room, request.entries[frame - first], plain.size, stored);
    for (const Piece& piece : pieces_in(pieces, plain))
      runs.push_back(run_for(piece, plain, split));
    stored += frames->stored(frame, frame).size;
  }
}

}  // namespace headrace::device
