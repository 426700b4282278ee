#pragma once

#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "arena.hpp"
#include "ledger.hpp"
#include "pipeline.hpp"
#include "poll.hpp"
#include "router.hpp"

namespace headrace {

/// Copying this much takes about as long as waking another thread.
inline constexpr std::uint64_t least_share = 256 * KiB;

/// Bytes on their way between stores and one device.
///
/// The pipeline, the tally, the stores and the pieces' memory must outlive it. One thread adds;
/// after that any may wait or cancel. When a wait throws, and when it is destroyed, it has stopped
/// and drained.
class Transfer {
 public:
  Transfer(Pipeline& pipeline, Tally& tally, const Terms& terms);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer();

  /// Admits a store, or throws if it cannot serve the required route. Comes before any `add`.
  /// With `frames`, which must outlive it too, the store is read as the file that it unpacks to.
  void admit(Store& store, const Frames* frames = nullptr);
  /// Starts on pieces of one store, in file order, after the work now queued on the stream.
  /// Throws, as a wait would, if the transfer has failed. `will_wait` says that the caller has
  /// nothing else to do.
  void add(Store& store, std::span<const Piece> pieces, bool will_wait = false);

  /// Returns once the item, or else every item, has moved. Throws if a file that was opened as a
  /// snapshot and holds any of those bytes has changed.
  void wait(const Poll& poll, std::optional<std::size_t> item = std::nullopt);
  /// Whether it has ended or failed by then.
  bool ends_within(std::chrono::milliseconds patience) {
    return ledger_.wait_for(std::nullopt, patience);
  }
  bool is_idle() const { return ledger_.is_idle(); }
  void drain() { ledger_.drain(); }
  void cancel();

 private:
  PlanLimits limits_for(Store& store, std::span<const Piece> pieces) const;
  void help(const Poll& poll);
  void fail_if_thrown(auto check);
  void throw_if_failed();
  void check_store(Store& store);

  Pipeline& pipeline_;
  Ledger ledger_;
  Arena<96> arena_;
  Router router_;
  std::pmr::vector<Store*> stores_{arena_.get()};
  /// Pairs of an item and a store that holds part of it. Empty if there is only one store.
  std::set<std::pair<std::size_t, Store*>> stores_by_item_;
};

}  // namespace headrace
