#include "engine/plan.hpp"

#include <algorithm>
#include <utility>

#include "engine/cpu_decode.hpp"
#include "engine/piece_iterator.hpp"
#include "util/handles.hpp"

namespace headrace::engine {
namespace {

// Small extents are coalesced into one chunk, so that they share a slot, a copy to the device and a
// place in a drive's queue.
constexpr std::uint64_t max_bytes_to_coalesce = 128 * KiB;
constexpr std::size_t max_coalesced_extents = 128;
// A server may read and check whole blocks of this size, so neighbouring requests should share
// none.
constexpr std::uint64_t server_block = MiB;
constexpr std::uint64_t first_early_bytes = 16 * MiB;
constexpr std::uint64_t max_early_bytes = 256 * MiB;

Chunk chunk_for(const RouteChoice& choice) {
  return {.route = choice.route,
          .wants_huge_pages = choice.wants_huge_pages,
          .is_cold = choice.is_cold,
          .not_direct = choice.not_direct};
}

void send_through_cache(Chunk& chunk) {
  if (chunk.route == Route::direct) chunk.not_direct = ragged_ends_code;
  chunk.route = Route::cached;
}

std::uint64_t warm_size(const PieceIterator& remaining, const PlanLimits& limits) {
  const bool in_subslots = limits.subslot_size > 0 && remaining.is_in_copy_of(limits.subslot_size);
  return in_subslots ? std::min(limits.subslot_size, limits.cached_size) : limits.cached_size;
}

// Asking the page cache takes system calls, so one answer serves all the chunks that it covers.
class ReadChoices {
 public:
  explicit ReadChoices(const ChooseRoute& choose) : choose_(choose) {}

  RouteChoice operator()(Extent ahead, std::uint64_t cached_size) {
    if (std::min(ahead.end(), ahead.offset + cached_size) > cached_end_) {
      last_ = choose_(ahead);
      cached_end_ = last_.route == Route::cached ? ahead.end() : 0;
    }
    return last_;
  }

 private:
  const ChooseRoute& choose_;
  RouteChoice last_{Route::cached};
  std::uint64_t cached_end_ = 0;
};

Chunk cut_read(PieceIterator& remaining, const PlanLimits& limits, ReadChoices& choose) {
  const std::uint64_t if_warm = warm_size(remaining, limits);
  const RouteChoice choice = choose(remaining.ahead(), if_warm);
  const std::uint64_t if_cached = choice.is_cold ? limits.cached_size : if_warm;
  Chunk chunk = chunk_for(choice);
  const Extent next = remaining.next();
  if (chunk.route == Route::direct && next.end() > limits.whole_blocks_end) {
    send_through_cache(chunk);
  }
  std::uint64_t unit = chunk.route == Route::cached ? 1 : limits.alignment;
  if (chunk.route == Route::mapped) unit = page_size();
  const std::uint64_t begin = align_down(next.offset, unit);
  std::uint64_t limit = begin + (chunk.route == Route::cached ? if_cached : limits.slot_size);
  if (chunk.route == Route::direct) limit = std::min(limit, limits.whole_blocks_end);
  if (chunk.route == Route::remote && limits.slot_size >= 2 * server_block)
    limit = align_down(limit, server_block);
  std::uint64_t end = remaining.take(chunk.pieces, next.offset, limit);
  // A mapped chunk grows a slot at a time, for as long as the route holds.
  while (chunk.route == Route::mapped && remaining.follows_closely(end) &&
         (limit += limits.slot_size) <= begin + limits.window_size &&
         choose(remaining.ahead(), if_warm).route == Route::mapped) {
    end = remaining.take(chunk.pieces, end, limit);
  }
  chunk.extents = {{begin, align_up(end, unit) - begin}};
  return chunk;
}

// The frames from the next piece's on that one slot can take.
codec::FrameRun frames_for_slot(Extent ahead, const PlanLimits& limits) {
  const codec::Frames& frames = *limits.frames;
  codec::FrameRun run{&frames, frames.framing().frame_at(ahead.offset),
                      frames.framing().frame_at(ahead.end() - 1)};
  const auto is_too_large = [&] {
    return limits.gpu_decoded_size > 0 ? run.plain().size > limits.gpu_decoded_size
                                       : room_to_decode(run, limits.alignment) > limits.slot_size;
  };
  const std::uint64_t begin = align_down(run.stored().offset, limits.alignment);
  run.last = frames.last_stored_by(run.first, run.last, begin + limits.slot_size);
  while (run.last > run.first && is_too_large()) --run.last;
  return run;
}

Chunk cut_frames(PieceIterator& remaining, const PlanLimits& limits, ReadChoices& choose) {
  const Extent ahead = remaining.ahead();
  codec::FrameRun run = frames_for_slot(ahead, limits);
  const bool gpu_decodes = limits.gpu_decoded_size > 0;
  const std::uint64_t if_warm =
      gpu_decodes && limits.subslot_size > 0 ? limits.subslot_size : limits.cached_size;
  Chunk chunk = chunk_for(choose(run.stored(), if_warm));
  if (chunk.route == Route::direct &&
      limits.frames->stored(run.first, run.first).end() > limits.whole_blocks_end) {
    send_through_cache(chunk);
  }
  const auto end_by = [&](std::uint64_t offset) {
    run.last = limits.frames->last_stored_by(run.first, run.last, offset);
  };
  if (chunk.route == Route::direct) end_by(limits.whole_blocks_end);
  if (chunk.route == Route::cached && !chunk.is_cold) end_by(run.stored().offset + if_warm);
  run.last = limits.frames->framing().frame_at(
      remaining.take(chunk.pieces, ahead.offset, run.plain().end()) - 1);
  const std::uint64_t unit = chunk.route == Route::cached ? 1 : limits.alignment;
  const std::uint64_t begin = align_down(run.stored().offset, unit);
  chunk.extents = {{begin, align_up(run.stored().end(), unit) - begin}};
  chunk.frames = run;
  chunk.gpu_decodes = gpu_decodes;
  return chunk;
}

// How many of the pieces of a packed file may share chunks. Pieces that share a frame always count
// as close, so that the frame is decoded once. A frame that no piece touches ends a chunk, however
// short the frame is.
std::size_t pieces_before_skip(std::span<const device::Piece> pieces,
                               const codec::Framing& framing) {
  const auto skips_frame = [&](const device::Piece& piece, const device::Piece& next) {
    return next.begin() > piece.end() &&
           framing.frame_at(next.begin()) > framing.frame_at(piece.end() - 1) + 1;
  };
  std::size_t count = 1;
  while (count < pieces.size() && !skips_frame(pieces[count - 1], pieces[count])) ++count;
  return count;
}

Chunk cut_write(PieceIterator& remaining, const PlanLimits& limits, const ChooseRoute& choose) {
  const Extent ahead = remaining.ahead();
  Chunk chunk = chunk_for(choose(ahead));
  std::uint64_t limit = ahead.end();
  if (chunk.route != Route::cached && chunk.route != Route::remote) {
    // The page cache works in whole pages, so a write that bypasses it must not share a page with
    // one that uses it.
    const std::uint64_t unit = std::max(limits.alignment, page_size());
    if (ahead.offset % unit != 0 || ahead.size < unit) {
      send_through_cache(chunk);
      limit = std::min(limit, align_down(ahead.offset, unit) + unit);
    } else {
      limit = align_down(limit, unit);
    }
  }
  chunk.extents = {
      {ahead.offset, remaining.take(chunk.pieces, ahead.offset, limit) - ahead.offset}};
  return chunk;
}

bool coalesce(Chunk& into, Chunk& chunk, const PlanLimits& limits) {
  const Extent extent = chunk.extents.front();
  const bool fits = into.route == chunk.route && chunk.route != Route::mapped && !chunk.frames &&
                    std::max(extent.size, into.extents.back().size) <= max_bytes_to_coalesce &&
                    extent.offset > into.extents.back().end() &&
                    into.extents.size() < max_coalesced_extents &&
                    into.size() + extent.size <= limits.slot_size;
  if (!fits) return false;
  into.extents.push_back(extent);
  std::ranges::move(chunk.pieces, std::back_inserter(into.pieces));
  return true;
}

bool can_go_in_place(const Chunk& chunk, const PlanLimits& limits) {
  const device::Piece& piece = chunk.pieces.front();
  if (chunk.route == Route::mapped || chunk.frames || !limits.is_reachable ||
      !std::ranges::all_of(chunk.pieces, &device::Piece::is_copy)) {
    return false;
  }
  const bool is_aligned =
      piece.bytes() == chunk.size() &&
      reinterpret_cast<std::uintptr_t>(piece.first_target()) % limits.alignment == 0;
  return (chunk.route == Route::cached || is_aligned) &&
         limits.is_reachable(chunk.route, {piece.first_target(), piece.bytes()});
}

Plan mark_in_place(Plan plan, Direction direction, const PlanLimits& limits) {
  for (Chunk& chunk : plan) {
    // A write with checksums goes through a slot, so that the bytes that are summed are the bytes
    // that are written, even if another thread changes the tensor.
    const bool needs_copy = direction == Direction::write && chunk.pieces.front().sums != nullptr;
    chunk.in_place = !needs_copy && can_go_in_place(chunk, limits);
  }
  return plan;
}

}  // namespace

Plan make_plan(Direction direction, std::span<const device::Piece> pieces, const PlanLimits& limits,
               const ChooseRoute& choose, const TakePlan& take_early) {
  Plan plan;
  const bool reads = direction == Direction::read;
  ReadChoices read_choices(choose);
  std::uint64_t planned = 0;
  std::uint64_t due = first_early_bytes;
  const auto plan_all = [&](PieceIterator remaining, const auto& cut) {
    while (!remaining.done()) {
      if (take_early && planned >= due) {
        take_early(mark_in_place(std::exchange(plan, {}), direction, limits));
        due = planned + std::min(planned, max_early_bytes);
      }
      Chunk chunk = cut(remaining);
      planned += chunk.size();
      if (plan.empty() || !coalesce(plan.back(), chunk, limits)) plan.push_back(std::move(chunk));
    }
  };
  while (limits.frames != nullptr && !pieces.empty()) {
    const std::size_t count = pieces_before_skip(pieces, limits.frames->framing());
    const std::uint64_t reach =
        limits.gpu_decoded_size > 0 ? limits.gpu_decoded_size : limits.slot_size;
    plan_all({pieces.first(count), codec::frame_size - 1, reach},
             [&](PieceIterator& remaining) { return cut_frames(remaining, limits, read_choices); });
    pieces = pieces.subspan(count);
  }
  if (!pieces.empty()) {
    plan_all({pieces, reads ? max_gap : 0, limits.slot_size}, [&](PieceIterator& remaining) {
      return reads ? cut_read(remaining, limits, read_choices)
                   : cut_write(remaining, limits, choose);
    });
  }
  return mark_in_place(std::move(plan), direction, limits);
}

}  // namespace headrace::engine
