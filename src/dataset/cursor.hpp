// Where a dataset's next pass begins, and the saved state that records it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "dataset/dataset_config.hpp"

namespace headrace::dataset {

/// One process in a group of `count` ranks or DataLoader workers that share the records.
struct GroupMember {
  std::uint64_t number = 0;
  std::uint64_t count = 1;
};

/// The positions from `first` up to `end` of one epoch. Workers that stop in mid-epoch each leave a
/// span, so a resumed pass may have several to deliver.
struct Span {
  std::uint64_t epoch = 0;
  std::uint64_t first = 0;
  std::uint64_t end = 0;
};
using Spans = std::vector<Span>;

/// What the ranks of another world size had left of an epoch, and the order that they had.
struct Resize {
  OrderConfig config;
  Spans spans;  ///< The last one's epoch is that in which the next ranks deliver them all.
};

/// What one pass delivers: the positions from `first` up to `end` of `order`.
struct EpochPlan {
  Order order;
  std::uint64_t world_size = 1;
  std::uint64_t first = 0;
  std::uint64_t end = 0;
};

/// A dataset's epoch, its position in that epoch, and its rank and worker. It does no I/O, and is
/// not thread-safe. headrace/dataset.hpp documents the methods that Dataset forwards here.
class Cursor {
 public:
  /// `config` must outlive the cursor. The group starts as RANK and WORLD_SIZE describe it.
  explicit Cursor(const DatasetConfig& config);

  std::uint64_t batches() const;

  /// Rewinds, and returns what the new pass must deliver. Throws if the rank is unknown.
  EpochPlan plan_epoch();
  /// Records that the current pass has delivered everything before `position`.
  void reach(std::uint64_t position);
  /// Records that a pass has found the end of its span. If that span was the last, this moves to
  /// the next epoch and returns false.
  bool start_next_span();

  void rewind();
  void set_epoch(std::uint64_t epoch);
  void set_group(GroupMember group);
  void set_worker(GroupMember worker);
  void follow_workers(const DatasetState& start, const std::vector<DatasetState>& workers,
                      std::uint64_t next);
  void load(const DatasetState& state);
  DatasetState state() const;

 private:
  // Where `position_` comes from.
  enum class Origin : std::uint8_t { start, state, pass };
  // What remains to be delivered.
  enum class Rest : std::uint8_t {
    epoch,         // every position from `position_` on
    spans,         // the positions up to `end_`, and then `later_`
    worker_spans,  // the same, but already this worker's share
  };

  std::uint64_t rank() const;
  OrderConfig order_config(std::uint64_t rank = 0) const;
  Order order_of(OrderConfig config, std::uint64_t epoch, std::span<const Resize> resizes) const;
  std::uint64_t share_size(std::uint64_t epoch) const;
  void check_world() const;
  void check_order(const DatasetState& state) const;
  std::vector<Resize> resizes_in(const DatasetState& state) const;
  void resize(std::uint64_t world_size);
  DatasetState order_entries() const;
  std::uint64_t end_of_share(std::uint64_t size, std::uint64_t first) const;
  Spans spans_in(const DatasetState& state) const;
  Spans share_of(Spans spans, GroupMember worker) const;
  void set_spans(Spans spans);

  const DatasetConfig* config_;
  GroupMember group_;
  std::optional<GroupMember> worker_;
  std::uint64_t world_size_;
  // The shuffle, block and window of a loaded state, so that a resumed run keeps its order.
  std::optional<OrderConfig> saved_;
  DatasetState loaded_;  // until the cursor moves, as the world size may be known only later
  std::vector<Resize> resizes_;  // of this epoch, oldest first

  std::uint64_t epoch_ = 0;
  std::uint64_t position_ = 0;
  Origin origin_ = Origin::start;
  Rest rest_ = Rest::epoch;
  std::uint64_t end_ = 0;  // of the latest plan, or of the first span
  Spans later_;
};

}  // namespace headrace::dataset
