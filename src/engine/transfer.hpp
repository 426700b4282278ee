// A *transfer* moves pieces between stores and one device, in one direction. Every load, save, copy
// and file call consists of transfers. The planner cuts the pieces into chunks, the Router gives
// each chunk a route, and the device's Pipeline runs them.
#pragma once

#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "engine/pipeline.hpp"
#include "engine/router.hpp"
#include "engine/transfer_state.hpp"
#include "util/cancel.hpp"

namespace headrace::engine {

/// Copying this much takes about as long as waking another thread.
inline constexpr std::uint64_t min_bytes_per_thread = 256 * KiB;

/// The pipeline, the report builder, the stores and the pieces' memory must outlive the transfer.
/// One thread admits and adds; after that any thread may wait or cancel. When `wait` throws, and
/// when the transfer is destroyed, it has stopped and *drained*: no byte is still moving.
class Transfer {
 public:
  Transfer(Pipeline& pipeline, ReportBuilder& report_builder, const TransferConfig& config);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer();

  /// Admits a store, or throws if it cannot serve the required route. A store is admitted before
  /// its pieces are added. A caller that waits for single items, or needs a route refused before
  /// any byte moves, admits every store first. With `frames`, which must outlive the transfer, the
  /// store is read as the unpacked file.
  void admit(storage::Store& store, const codec::Frames* frames = nullptr);
  /// Starts moving pieces of one store, which are in file order, after the work now queued on the
  /// stream. Throws if the transfer has failed. `will_wait` says that the caller blocks on the
  /// transfer next, so this call may already run a chunk of a small one.
  void add(storage::Store& store, std::span<const device::Piece> pieces, bool will_wait = false);

  /// Returns once the pieces with this Piece::item, or else all pieces, have moved. It can be
  /// cancelled. Throws if a file that was opened as immutable and holds any of those bytes has
  /// changed.
  void wait(std::optional<std::size_t> item = std::nullopt);
  /// Whether the transfer has ended or failed within the timeout.
  bool ends_within(std::chrono::milliseconds timeout) {
    return state_.wait_for(std::nullopt, timeout);
  }
  bool is_idle() const { return state_.is_idle(); }
  /// Waits until no byte is moving. It does not throw, and cannot be cancelled.
  void drain() { state_.drain(); }
  /// Stops the transfer and drains it. Unless it had ended, `wait` then throws.
  void cancel();

 private:
  PlanLimits limits_for(storage::Store& store, std::span<const device::Piece> pieces);
  void run_own_chunks();
  void fail_if_thrown(auto check);
  void throw_if_failed();
  void check_stores(std::span<storage::Store* const> stores);

  Pipeline& pipeline_;
  TransferState state_;
  Router router_;
  std::vector<storage::Store*> stores_;
  /// Pairs of an item and a store that holds some of it. Empty if there is only one store.
  std::set<std::pair<std::size_t, storage::Store*>> stores_by_item_;
};

}  // namespace headrace::engine
