#include "job.hpp"

#include <algorithm>

#include "decode_queue.hpp"
#include "decoding.hpp"
#include "fail.hpp"
#include "reasons.hpp"
#include "text.hpp"

namespace headrace {
namespace {

// For a shorter read, asking whether it is cached would be much of its cost.
constexpr std::uint64_t least_filling_read = 256 * KiB;

Landing landing_of(const Job& job) {
  const Chunk& chunk = job.chunk;
  const std::uint64_t offset = chunk.extents.front().offset;
  if (chunk.route == Route::mapped) return {job.window.bytes(), offset, true};
  if (chunk.in_place) return {{chunk.pieces.front().first_target(), chunk.size()}, offset};
  return {job.lease.bytes().first(chunk.size()), offset, false, chunk.route == Route::direct};
}

void pin_once(Slot& slot, Device& device, Tally& tally) {
  std::call_once(slot.pin_tried, [&] {
    try {
      slot.pin = device.pin({slot.bytes});
    } catch (const Refusal& refusal) {
      slot.pin_refusal = refusal.reason();
    }
  });
  if (slot.pin_refusal) tally.fallback(*slot.pin_refusal);
}

std::uint64_t storage_bytes(const Chunk& chunk, const Store& store) {
  if (chunk.in_place) return chunk.bytes();
  const std::uint64_t end = chunk.extents.back().end();
  const std::uint64_t file_end = std::max(store.traits().size, chunk.needed_end());
  return chunk.size() - (end - std::min(end, file_end));
}

std::uint64_t filler_bytes(const Chunk& chunk) {
  std::uint64_t total = 0;
  for (const Piece& piece : chunk.pieces) total += piece.count;
  return total;
}

}  // namespace

void Job::prepare_slot(Device& device, std::uint64_t size) const {
  Slot* const slot = lease.slot;
  if (slot == nullptr || !slot->bytes.empty()) return;
  try {
    slot->memory = allocate_for_dma(device, size);
  } catch (const std::bad_alloc&) {
    throw Refusal({"no_gpu_scratch",
                   fmt::format("The GPU has no room for {} to receive DMA.", format_bytes(size)),
                   "Free some GPU memory."});
  }
  slot->bytes = {slot->memory.data, size};
  slot->pin = store->direct().register_memory(device, slot->bytes);
}

void Job::use_page_cache(Device& device) {
  const auto move = [&](std::uint64_t offset, std::span<std::byte> bytes) {
    if (ledger->terms().caches_all && bytes.size() >= least_filling_read)
      store->fill_cache({offset, bytes.size()});
    direction() == Direction::read ? store->read(offset, bytes) : store->write(offset, bytes);
  };
  if (chunk.route == Route::mapped) {
    window = store->map(chunk.extents.front());
    window_pin = device.pin(landing_of(*this));
  } else if (chunk.in_place) {
    for (const Piece& piece : chunk.pieces) {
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

std::vector<Access> Job::accesses() const {
  std::vector<Access> all;
  all.reserve(chunk.extents.size());
  std::span<std::byte> rest = landing_of(*this).bytes;
  const std::uint64_t end = chunk.needed_end();
  for (const auto& [offset, size] : chunk.extents) {
    all.push_back({direction(), offset, rest.first(size), std::min(size, end - offset)});
    rest = rest.subspan(size);
  }
  return all;
}

void Job::start(Device& device, const Access& access, Completion done) const {
  if (chunk.route == Route::direct) return store->direct().start(device, access, std::move(done));
  if (chunk.route != Route::remote) return store->start(access, std::move(done));
  const auto has_failed = [ledger = ledger] { return ledger->error() != nullptr; };
  store->remote()->start(access, {has_failed, ledger->terms().require.has_value()},
                         std::move(done));
}

bool Job::end_access(std::exception_ptr failure, std::optional<Route> route) {
  if (!error) error = std::move(failure);
  if (route) route_taken = common_route(route_taken, *route);
  return --open_accesses == 0;
}

void Job::check_route() {
  if (route_taken != Route::compat && route_taken != Route::unconfirmed) return;
  const Reason reason = no_proof(*route_taken, store->traits().name);
  if (ledger->terms().require) throw Refusal(reason);
  chunk.not_direct = ledger->tally().not_direct(reason);
}

void Job::copy(Device& device, Hurry hurry) {
  segments = segments_of(chunk.pieces);
  if (chunk.in_place) {
    if (!segments.empty()) fence = device.sum({chunk.pieces, segments});
    return;
  }
  const auto rearranged = chunk.pieces_in_slot();
  const std::vector<Piece>& pieces = rearranged ? *rearranged : chunk.pieces;
  if (!segments.empty()) decoder = nullptr;
  if (decoder != nullptr) {
    pin_once(*lease.slot, device, ledger->tally());
    try {
      auto fences = decoder->start(*chunk.frames, landing_of(*this), pieces);
      fence = std::move(fences.copied);
      decoded = std::move(fences.decoded);
      return;
    } catch (const Refusal& refusal) {
      ledger->tally().fallback(refusal.reason());
      decoder = nullptr;
    }
  }
  const auto plain = chunk.frames ? decode_chunk(chunk, lease.bytes(), device.traits().id.is_host())
                                  : landing_of(*this);
  if (!plain) return;
  const Landing& landing = *plain;
  if (lease.slot != nullptr && !landing.on_device) pin_once(*lease.slot, device, ledger->tally());
  if (hurry == Hurry::no && !lease.part.empty() && lease.slot->pin) hurry = Hurry::least;
  fence = direction() == Direction::read ? device.deliver(landing, {pieces, segments}, hurry)
                                         : device.collect(landing, {pieces, segments}, hurry);
}

Moved Job::account() const {
  for (const Segment& segment : segments) {
    const Piece& piece = chunk.pieces[segment.piece];
    piece.sums->add({piece.begin() + segment.skip, segment.size}, segment.remainder);
  }
  const Moved moved{route_taken.value_or(chunk.route),
                    ledger->terms().only_checks ? filler_bytes(chunk) : chunk.bytes(),
                    storage_bytes(chunk, *store)};
  ledger->tally().count(moved.route, moved.bytes, moved.storage_bytes);
  if (chunk.frames) ledger->tally().decoded(decoder != nullptr ? "gpu" : "cpu", moved.bytes);
  return moved;
}

}  // namespace headrace
