#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "ledger.hpp"
#include "pipeline.hpp"
#include "poll.hpp"
#include "router.hpp"

namespace headrace {

/// Bytes on their way from stores to one device.
///
/// The pipeline, the tally, the stores and the targets must outlive it. One thread adds; after
/// that any may wait. When a wait throws, and when it is destroyed, it has stopped and drained.
class Transfer {
 public:
  Transfer(Pipeline& pipeline, Tally& tally, std::optional<Route> require, void* stream);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer();

  /// Admits a store, or throws if it cannot serve the required route. Comes before any `add`.
  void admit(Store& store);
  /// Starts on pieces of one store, in file order, after the work now queued on the stream.
  /// Throws, as a wait would, if the transfer has failed.
  void add(Store& store, std::span<const Piece> pieces);

  /// Returns once the item, or else every item, is filled from stores that have not changed.
  void wait(const Poll& poll, std::optional<std::size_t> item = std::nullopt);
  void cancel();

 private:
  void throw_if_failed();

  Pipeline& pipeline_;
  void* const stream_;
  Router router_;
  Ledger ledger_;
  std::vector<Store*> stores_;
};

}  // namespace headrace
