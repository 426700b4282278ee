#include "engine/transfer.hpp"

#include <algorithm>

#include "storage/second_read.hpp"

namespace headrace::engine {
namespace {

bool is_cached(const Chunk& chunk) { return chunk.route == Route::cached && !chunk.is_cold; }

// The kernel serializes writes that extend a file, so each run of uncached writes allocates its
// blocks first.
void reserve_runs(const Plan& plan, storage::Store& store) {
  for (auto first = plan.begin(); first != plan.end();) {
    auto last = std::adjacent_find(first, plan.end(), [](const Chunk& a, const Chunk& b) {
      return is_cached(a) || is_cached(b) || b.extents.size() > 1 ||
             a.extents.front().end() != b.extents.front().offset;
    });
    if (last == plan.end()) --last;
    const std::uint64_t begin = first->extents.front().offset;
    if (last != first) store.reserve({begin, last->extents.front().end() - begin});
    first = last + 1;
  }
}

}  // namespace

Transfer::Transfer(Pipeline& pipeline, ReportBuilder& report_builder, const TransferConfig& config)
    : pipeline_(pipeline),
      state_(report_builder, config),
      router_(pipeline.device(), pipeline.codec_scratch(), pipeline.sizing(), state_.config(),
              report_builder) {}

Transfer::~Transfer() { cancel(); }

void Transfer::fail_if_thrown(auto check) {
  try {
    check();
  } catch (const Error&) {
    state_.fail(std::current_exception());
    throw;
  }
}

void Transfer::admit(storage::Store& store, const codec::Frames* frames) {
  fail_if_thrown([&] {
    if (frames != nullptr) frames->require_decoder();
    router_.admit(store, frames);
  });
  stores_.push_back(&store);
}

void Transfer::add(storage::Store& store, std::span<const device::Piece> pieces, bool will_wait) {
  throw_if_failed();
  if (pieces.empty()) return;
  if (stores_.size() > 1) {
    for (const device::Piece& piece : pieces)
      stores_by_item_.emplace_hint(stores_by_item_.end(), piece.item, &store);
  }
  const TransferConfig& config = state_.config();
  // Only reads start while they are still being planned. Reserving a write's blocks would wait for
  // the chunks that had started, and a required route must be refused before any byte moves.
  const bool starts_early =
      config.direction == Direction::read && !config.is_small && !config.require;
  const auto start = [&](Plan early_plan) {
    throw_if_failed();
    pipeline_.submit(std::move(early_plan), store, state_);
  };
  router_.begin(pieces);
  Plan plan = make_plan(
      config.direction, pieces, limits_for(store, pieces),
      [&](Extent extent) { return router_.choose(store, extent); },
      starts_early ? start : TakePlan());
  if (config.require == Route::direct && std::ranges::any_of(plan, is_cached)) {
    state_.report_builder().not_direct(
        {std::string(ragged_ends_code),
         "Bytes in a partial block of the file go through the page cache.", ""});
  }
  if (config.direction == Direction::write) reserve_runs(plan, store);
  // Even an asynchronous caller blocks where that ends sooner than waiting for a worker: on a short
  // chunk in the page cache, and on longer ones there while the workers are busy. If the transfer
  // had other chunks open, the caller might be given one that waits for a drive.
  const bool is_short = plan.size() == 1 && plan[0].size() <= min_bytes_per_thread;
  const bool beats_worker =
      (is_short || pipeline_.is_busy()) && state_.is_idle() && std::ranges::all_of(plan, is_cached);
  pipeline_.submit(std::move(plan), store, state_, config.is_small && (will_wait || beats_worker));
}

PlanLimits Transfer::limits_for(storage::Store& store, std::span<const device::Piece> pieces) {
  const Sizing& sizing = pipeline_.sizing();
  const storage::StoreTraits& file = store.traits();
  PlanLimits limits{sizing.slot_size, sizing.window_size, file.alignment};
  limits.frames = router_.frames_of(store);
  if (limits.frames != nullptr) limits.gpu_decoded_size = router_.open_decoder(store);
  const std::uint64_t end = limits.frames != nullptr ? 0 : pieces.back().end();
  limits.whole_blocks_end = align_down(std::max(file.size, end), file.alignment);
  if (state_.config().is_small) {
    const std::uint64_t span = pieces.back().end() - pieces.front().begin();
    const std::uint64_t shares =
        std::clamp<std::uint64_t>(span / min_bytes_per_thread, 1, pipeline_.spare_threads());
    limits.cached_size = std::min(sizing.slot_size, align_up(span / shares + 1, 4 * KiB));
  } else {
    limits.subslot_size = sizing.subslot_size;
  }
  if (pipeline_.device().traits().id.is_host()) {
    limits.is_reachable = [](Route, auto) { return true; };
  } else {
    limits.is_reachable = [&store](Route route, auto memory) {
      return route == Route::direct && store.direct()->is_registered(memory);
    };
  }
  return limits;
}

void Transfer::run_own_chunks() {
  for (auto checked = Clock::now(); pipeline_.run_one(state_);) {
    if (Clock::now() - checked < cancel_check_interval) continue;
    check_cancelled();
    checked = Clock::now();
  }
}

void Transfer::check_stores(std::span<storage::Store* const> stores) {
  std::vector<storage::SecondRead*> unconfirmed;
  for (storage::Store* store : stores) {
    fail_if_thrown([&] { store->check_unchanged(); });
    for (const Reason& reason : store->fallbacks()) state_.report_builder().fallback(reason);
    storage::SecondRead* const again = store->second_read();
    if (again != nullptr && again->has_unconfirmed() &&
        (unconfirmed.empty() || unconfirmed.back() != again))
      unconfirmed.push_back(again);
  }
  if (unconfirmed.empty()) return;
  try {
    fail_if_thrown([&] {
      parallel_for(unconfirmed.size(), [&](std::size_t i) { unconfirmed[i]->confirm(); });
    });
  } catch (...) {
    // After an interruption, a later wait must not take the bytes for confirmed.
    state_.fail(std::make_exception_ptr(cancelled_error("the transfer")));
    throw;
  }
}

void Transfer::wait(std::optional<std::size_t> item) {
  try {
    if (!state_.is_idle()) {
      const Pipeline::WaitTimer waiting(pipeline_, state_);
      if (state_.config().is_small) run_own_chunks();
      while (!state_.wait_for(item, cancel_check_interval)) check_cancelled();
    }
    throw_if_failed();
    if (!item || stores_.size() == 1) return check_stores(stores_);
    for (auto at = stores_by_item_.lower_bound({*item, nullptr});
         at != stores_by_item_.end() && at->first == *item; ++at) {
      check_stores({&at->second, 1});
    }
  } catch (...) {
    cancel();
    throw;
  }
}

void Transfer::cancel() {
  if (state_.is_idle()) return;
  state_.fail(std::make_exception_ptr(cancelled_error("the transfer")));
  pipeline_.withdraw(state_);
  state_.drain();
}

void Transfer::throw_if_failed() {
  if (const auto error = state_.error()) {
    cancel();
    // A file that changed makes other things fail, and is the better explanation.
    for (storage::Store* store : stores_) store->check_unchanged();
    try {
      std::rethrow_exception(error);
    } catch (const Error& failure) {
      for (storage::Store* store : stores_) {
        if (failure.kind() == ErrorKind::checksum && store->remote() != nullptr)
          store->remote()->check_prefix();
      }
      throw;
    }
  }
}

}  // namespace headrace::engine
