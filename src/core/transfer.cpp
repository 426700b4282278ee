#include "transfer.hpp"

namespace headrace {

Transfer::Transfer(Pipeline& pipeline, Tally& tally, std::optional<Route> require, void* stream)
    : pipeline_(pipeline),
      stream_(stream),
      router_(pipeline.device().traits(), pipeline.sizing(), require, tally),
      ledger_(tally, !require) {}

Transfer::~Transfer() { cancel(); }

void Transfer::admit(Store& store) {
  router_.check_required(store);
  stores_.push_back(&store);
}

void Transfer::add(Store& store, std::span<const Piece> pieces) {
  throw_if_failed();
  if (pieces.empty()) return;
  pipeline_.device().order_after(stream_);
  pipeline_.submit(
      pieces, [&](Extent extent) { return router_.choose(store, extent); }, store, ledger_);
}

void Transfer::wait(const Poll& poll, std::optional<std::size_t> item) {
  constexpr std::chrono::milliseconds poll_interval{50};
  try {
    while (!ledger_.wait_for(item, poll_interval)) {
      if (poll) poll();
    }
    throw_if_failed();
    for (Store* store : stores_) {
      store->check_unchanged();
      for (const Reason& reason : store->fallbacks()) ledger_.tally().fallback(reason);
    }
  } catch (...) {
    cancel();
    throw;
  }
}

void Transfer::cancel() {
  if (!ledger_.is_idle()) {
    ledger_.fail(std::make_exception_ptr(
        Error(ErrorKind::storage, "the transfer was cancelled", ECANCELED)));
    pipeline_.withdraw(ledger_);
  }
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
