// Where a dataset's next pass begins, and the saved state that records it.
#pragma once

#include <cstdint>
#include <optional>

#include "course.hpp"

namespace headrace {

/// One of several processes that share the records.
struct Member {
  std::uint64_t number = 0;
  std::uint64_t count = 1;
};

/// The positions that one pass delivers.
struct PassPlan {
  Order order;
  std::uint64_t world_size = 1;
  std::uint64_t first = 0;
  std::uint64_t end = 0;
};

/// A dataset's epoch, its position in that, and its place among ranks and workers. It does no I/O,
/// and is not thread-safe. The methods that Dataset also has are described there.
class Cursor {
 public:
  /// The course must outlive the cursor. The group is at first the launcher's.
  explicit Cursor(const Course& course);

  std::uint64_t batches() const;

  /// Rewinds, and gives what the new pass must deliver. Throws if the rank is not known.
  PassPlan plan_pass();
  /// Records that the pass of the latest plan has come that far.
  void reach(std::uint64_t position);
  /// Records that a pass has found the end of its epoch.
  void finish_epoch() { set_epoch(epoch_ + 1); }

  void rewind();
  void set_epoch(std::uint64_t epoch);
  void set_group(Member group);
  void set_worker(Member worker);
  void load(const DatasetState& state);
  DatasetState state() const;

 private:
  // Where `position_` comes from.
  enum class Origin : std::uint8_t { start, state, pass };

  std::uint64_t world_size() const { return course_->options.world_size.value_or(group_.count); }
  std::uint64_t rank() const;
  OrderConfig order_config(std::uint64_t rank = 0) const;
  void check_world() const;
  DatasetState order_entries() const;
  std::uint64_t end_of_part(std::uint64_t first) const;

  const Course* course_;
  Member group_;
  std::optional<Member> worker_;
  // A loaded state brings these two, so that its run keeps its order.
  Shuffle shuffle_;
  std::uint64_t default_block_;

  std::uint64_t epoch_ = 0;
  std::uint64_t position_ = 0;
  Origin origin_ = Origin::start;
  std::optional<std::uint64_t> end_;  // of the latest plan, or of a worker's loaded state
};

}  // namespace headrace
