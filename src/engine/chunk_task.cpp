#include "engine/chunk_task.hpp"

#include <algorithm>

#include "engine/cpu_decode.hpp"
#include "util/error.hpp"
#include "util/reason.hpp"
#include "util/text.hpp"

namespace headrace::engine {
namespace {

// Shorter reads do not advise the kernel, since that call would be much of their cost.
constexpr std::uint64_t min_filling_read = 256 * KiB;

device::BufferView view_of(const ChunkTask& task) {
  const Chunk& chunk = task.chunk;
  const std::uint64_t offset = chunk.extents.front().offset;
  if (chunk.route == Route::mapped) return {task.window.bytes(), offset, true};
  if (chunk.in_place) return {{chunk.pieces.front().first_target(), chunk.size()}, offset};
  return {task.lease.bytes().first(chunk.size()), offset, false, chunk.route == Route::direct};
}

void pin_once(Slot& slot, device::Device& device, ReportBuilder& report_builder) {
  std::call_once(slot.pin_tried, [&] {
    try {
      slot.pin = device.pin({slot.bytes});
    } catch (const RouteUnavailable& refusal) {
      slot.pin_refusal = refusal.reason();
    }
  });
  if (slot.pin_refusal) report_builder.fallback(*slot.pin_refusal);
}

std::uint64_t storage_bytes(const Chunk& chunk, const storage::Store& store) {
  if (chunk.in_place) return chunk.bytes();
  const std::uint64_t end = chunk.extents.back().end();
  const std::uint64_t file_end = std::max(store.traits().size, chunk.needed_end());
  return chunk.size() - (end - std::min(end, file_end));
}

std::vector<device::CodedFrame> coded_frames(const codec::FrameRun& run) {
  std::vector<device::CodedFrame> frames;
  frames.reserve(run.last - run.first + 1);
  device::CodedFrame next;
  for (std::size_t frame = run.first; frame <= run.last; ++frame) {
    next.plain_size = static_cast<std::uint32_t>(run.frames->plain(frame, frame).size);
    next.entry = run.frames->entry(frame);
    frames.push_back(next);
    next.plain_offset += next.plain_size;
    next.stored_offset += run.frames->stored(frame, frame).size;
  }
  return frames;
}

std::uint64_t checked_bytes(const Chunk& chunk) {
  std::uint64_t total = 0;
  for (const device::Piece& piece : chunk.pieces) total += piece.count;
  return total;
}

}  // namespace

void ChunkTask::prepare_slot(device::Device& device, std::uint64_t size) const {
  Slot* const slot = lease.slot;
  if (slot == nullptr || !slot->bytes.empty()) return;
  try {
    slot->memory = device::allocate_for_dma(device, size);
  } catch (const std::bad_alloc&) {
    throw RouteUnavailable(
        {"no_gpu_scratch",
         fmt::format("The GPU has no room for {} to receive DMA.", format_bytes(size)),
         "Free some GPU memory."});
  }
  slot->bytes = {slot->memory.data, size};
  slot->pin = store->direct()->register_memory(device, slot->bytes);
}

void ChunkTask::use_page_cache(device::Device& device) {
  storage::Store& local = store->require_local();
  storage::PageCache* const cache = local.page_cache();
  for (const Extent& extent : chunk.extents) {
    const bool fills =
        chunk.wants_huge_pages || (state->config().caches_all && extent.size >= min_filling_read);
    if (cache != nullptr && fills) cache->fill(extent);
  }
  const auto move = [&](std::uint64_t offset, std::span<std::byte> bytes) {
    direction() == Direction::read ? local.read(offset, bytes) : local.write(offset, bytes);
  };
  if (chunk.route == Route::mapped) {
    window = cache->map(chunk.extents.front());
    window_pin = device.pin(view_of(*this));
  } else if (chunk.in_place) {
    for (const device::Piece& piece : chunk.pieces) {
      move(piece.begin(), {piece.first_target(), piece.bytes()});
    }
  } else {
    std::span<std::byte> rest = lease.bytes();
    for (const auto& [offset, size] : chunk.extents) {
      move(offset, rest.first(size));
      rest = rest.subspan(size);
    }
  }
}

std::vector<storage::Access> ChunkTask::accesses() const {
  std::vector<storage::Access> all;
  all.reserve(chunk.extents.size());
  std::span<std::byte> rest = view_of(*this).bytes;
  const std::uint64_t end = chunk.needed_end();
  const bool insists_on_server = state->config().require == Route::remote;
  for (const auto& [offset, size] : chunk.extents) {
    all.push_back({direction(), offset, rest.first(size), std::min(size, end - offset),
                   state->cancel_token(), insists_on_server});
    rest = rest.subspan(size);
  }
  return all;
}

void ChunkTask::start(device::Device& device, const storage::Access& access,
                      storage::Completion done) const {
  if (chunk.route == Route::direct) return store->direct()->start(device, access, std::move(done));
  storage::Store& target = chunk.route == Route::remote ? *store : store->require_local();
  target.start(access, std::move(done));
}

bool ChunkTask::end_access(std::exception_ptr failure, std::optional<Route> route) {
  if (!error) error = std::move(failure);
  if (route) route_taken = common_route(route_taken, *route);
  return --open_accesses == 0;
}

void ChunkTask::check_route() {
  if (route_taken != Route::compat && route_taken != Route::unconfirmed) return;
  const Reason reason = no_proof(*route_taken, store->traits().name);
  if (state->config().require) throw RouteUnavailable(reason);
  chunk.not_direct = state->report_builder().not_direct(reason);
}

void ChunkTask::copy(device::Device& device, device::CopyMode mode) {
  segments = device::segments_of(chunk.pieces);
  if (chunk.in_place) {
    if (!segments.empty()) fence = device.sum({chunk.pieces, segments});
    return;
  }
  const auto rearranged = chunk.pieces_in_slot();
  const std::vector<device::Piece>& pieces = rearranged ? *rearranged : chunk.pieces;
  const auto source = chunk.frames && !chunk.gpu_decodes
                          ? decode_chunk(chunk, lease.bytes(), device.traits().id.is_host())
                          : view_of(*this);
  if (!source) return;
  const device::BufferView& view = *source;
  if (lease.slot != nullptr && !view.on_device)
    pin_once(*lease.slot, device, state->report_builder());
  if (chunk.gpu_decodes) {
    const Extent stored = chunk.frames->stored();
    frames = coded_frames(*chunk.frames);
    const bool is_pinned = !view.on_device && lease.slot->pin;
    fence = device.decode(
        {view.between(stored.offset, stored.end()), stored.offset, false, view.on_device},
        {chunk.frames->plain(), frames}, {pieces, segments},
        is_pinned ? device::CopyMode::batched : device::CopyMode::async);
    return;
  }
  if (mode == device::CopyMode::async && !lease.subslot.empty() && lease.slot->pin)
    mode = device::CopyMode::batched;
  fence = direction() == Direction::read ? device.deliver(view, {pieces, segments}, mode)
                                         : device.collect(view, {pieces, segments}, mode);
}

ChunkCounts ChunkTask::account() const {
  for (std::size_t i = 0; i < frames.size(); ++i)
    chunk.frames->frames->check(chunk.frames->first + i, frames[i].verdict);
  device::add_to_checksums(chunk.pieces, segments);
  const ChunkCounts counts{route_taken.value_or(chunk.route),
                           state->config().only_checks ? checked_bytes(chunk) : chunk.bytes(),
                           storage_bytes(chunk, *store)};
  state->report_builder().count(counts.route, counts.bytes, counts.storage_bytes);
  if (chunk.frames)
    state->report_builder().decoded(chunk.gpu_decodes ? "gpu" : "cpu", counts.bytes);
  return counts;
}

}  // namespace headrace::engine
