// Where a dataset's next pass begins, and the saved state that records it.
#pragma once

#include <cstdint>
#include <optional>

#include "dataset/dataset_config.hpp"

namespace headrace::dataset {

/// One process in a group of `count` ranks or DataLoader workers that share the records.
struct GroupMember {
  std::uint64_t number = 0;
  std::uint64_t count = 1;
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
  /// Records that a pass has found the end of its epoch.
  void finish_epoch() { set_epoch(epoch_ + 1); }

  void rewind();
  void set_epoch(std::uint64_t epoch);
  void set_group(GroupMember group);
  void set_worker(GroupMember worker);
  void load(const DatasetState& state);
  DatasetState state() const;

 private:
  // Where `position_` comes from.
  enum class Origin : std::uint8_t { start, state, pass };

  std::uint64_t world_size() const { return config_->options.world_size.value_or(group_.count); }
  std::uint64_t rank() const;
  OrderConfig order_config(std::uint64_t rank = 0) const;
  void check_world() const;
  DatasetState order_entries() const;
  std::uint64_t end_of_share(std::uint64_t first) const;

  const DatasetConfig* config_;
  GroupMember group_;
  std::optional<GroupMember> worker_;
  // A loaded state overrides these two, so that a resumed run keeps its order.
  Shuffle shuffle_;
  std::uint64_t default_block_;

  std::uint64_t epoch_ = 0;
  std::uint64_t position_ = 0;
  Origin origin_ = Origin::start;
  std::optional<std::uint64_t> end_;  // of the latest plan, or of a worker's loaded state
};

}  // namespace headrace::dataset
