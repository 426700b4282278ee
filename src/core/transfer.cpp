#include "transfer.hpp"

#include <algorithm>

namespace headrace {
namespace {

bool is_cached(const Chunk& chunk) { return chunk.route == Route::cached; }

// A write that makes a file longer runs alone, so a run of them gets its blocks first.
void reserve_runs(const Plan& plan, Store& store) {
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

Transfer::Transfer(Pipeline& pipeline, Tally& tally, const Terms& terms)
    : pipeline_(pipeline),
      ledger_(tally, terms),
      router_(pipeline.device(), pipeline.sizing(), ledger_.terms(), tally, arena_.get()) {}

Transfer::~Transfer() { cancel(); }

void Transfer::fail_if_thrown(auto check) {
  try {
    check();
  } catch (const Error&) {
    ledger_.fail(std::current_exception());
    throw;
  }
}

void Transfer::admit(Store& store, const Frames* frames) {
  fail_if_thrown([&] {
    if (frames != nullptr) frames->require_decoder();
    router_.admit(store, frames);
  });
  stores_.push_back(&store);
}

void Transfer::add(Store& store, std::span<const Piece> pieces, bool will_wait) {
  throw_if_failed();
  if (pieces.empty()) return;
  if (stores_.size() > 1) {
    for (const Piece& piece : pieces)
      stores_by_item_.emplace_hint(stores_by_item_.end(), piece.item, &store);
  }
  const Terms& terms = ledger_.terms();
  // A long write stays whole, since reserving its blocks would wait for the part that had started.
  // A required route is refused before any of the pieces moves.
  const bool starts_early = terms.direction == Direction::read && !terms.is_brief && !terms.require;
  const auto start = [&](Plan stretch) {
    throw_if_failed();
    pipeline_.submit(std::move(stretch), store, ledger_);
  };
  Plan plan = make_plan(
      terms.direction, pieces, limits_for(store, pieces),
      [&](Extent extent) { return router_.choose(store, extent); },
      starts_early ? start : TakePlan());
  if (terms.require == Route::direct && std::ranges::any_of(plan, is_cached)) {
    ledger_.tally().not_direct({std::string(ragged_ends),
                                "Bytes in a partial block of the file go through the page cache.",
                                ""});
  }
  if (terms.direction == Direction::write) reserve_runs(plan, store);
  const bool is_instant = plan.size() == 1 && is_cached(plan[0]) && plan[0].size() <= least_share;
  const bool starts_here =
      will_wait || is_instant || (is_cached(plan[0]) && pipeline_.is_crowded());
  pipeline_.submit(std::move(plan), store, ledger_, terms.is_brief && starts_here);
}

PlanLimits Transfer::limits_for(Store& store, std::span<const Piece> pieces) const {
  const Sizing& sizing = pipeline_.sizing();
  const StoreTraits& file = store.traits();
  PlanLimits limits{sizing.slot_size, sizing.window_size, file.alignment};
  limits.frames = router_.frames_of(store);
  limits.whole_blocks_end = align_down(std::max(file.size, pieces.back().end()), file.alignment);
  if (ledger_.terms().is_brief) {
    const std::uint64_t span = pieces.back().end() - pieces.front().begin();
    const std::uint64_t shares =
        std::clamp<std::uint64_t>(span / least_share, 1, pipeline_.spare_threads());
    limits.cached_size = std::min(sizing.slot_size, align_up(span / shares + 1, 4 * KiB));
  } else {
    limits.part_size = sizing.part_size;
  }
  if (pipeline_.device().traits().id.is_host()) {
    limits.is_reachable = [](Route, auto) { return true; };
  } else {
    limits.is_reachable = [&store](Route route, auto memory) {
      return route == Route::direct && store.direct().is_registered(memory);
    };
  }
  return limits;
}

void Transfer::help(const Poll& poll) {
  for (auto polled = Clock::now(); pipeline_.help(ledger_);) {
    if (!poll || Clock::now() - polled < poll_interval) continue;
    poll();
    polled = Clock::now();
  }
}

void Transfer::check_store(Store& store) {
  fail_if_thrown([&] { store.check_unchanged(); });
  for (const Reason& reason : store.fallbacks()) ledger_.tally().fallback(reason);
}

void Transfer::wait(const Poll& poll, std::optional<std::size_t> item) {
  try {
    if (!ledger_.is_idle()) {
      const Pipeline::Caller caller(pipeline_, ledger_);
      if (!item) help(poll);
      while (!ledger_.wait_for(item, poll_interval)) {
        if (poll) poll();
      }
    }
    throw_if_failed();
    if (!item || stores_.size() == 1) {
      for (Store* store : stores_) check_store(*store);
      return;
    }
    for (auto at = stores_by_item_.lower_bound({*item, nullptr});
         at != stores_by_item_.end() && at->first == *item; ++at) {
      check_store(*at->second);
    }
  } catch (...) {
    cancel();
    throw;
  }
}

void Transfer::cancel() {
  if (ledger_.is_idle()) return;
  ledger_.fail(
      std::make_exception_ptr(Error(ErrorKind::storage, "the transfer was cancelled", ECANCELED)));
  pipeline_.withdraw(ledger_);
  ledger_.drain();
}

void Transfer::throw_if_failed() {
  if (const auto error = ledger_.error()) {
    cancel();
    // A file that shrank makes other things fail, and is the better explanation.
    for (Store* store : stores_) store->check_unchanged();
    std::rethrow_exception(error);
  }
}

}  // namespace headrace
