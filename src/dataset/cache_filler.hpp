// A true permutation reads single records, which a drive delivers several times more slowly than
// whole files. So if the consumer waits for such reads and the shards fit in memory, a pass reads
// the shards into the page cache in order. That ends sooner than the scattered reads would.
#pragma once

#include "dataset/cursor.hpp"

namespace headrace::dataset {

/// Used by the consumer's thread, between batches.
class CacheFiller {
 public:
  /// `config` and `report_builder` must outlive the filler.
  CacheFiller(const DatasetConfig& config, const EpochPlan& plan,
              engine::ReportBuilder& report_builder);

  /// Call it after a wait for a batch, with the seconds in which the consumer's stream was idle.
  void add_wait(double seconds);
  bool is_filling() const { return phase_ == Phase::filling; }
  /// Fills for a few seconds. Batches go on between calls, so that other ranks never wait for long.
  /// It can be cancelled.
  void fill_some();

 private:
  enum class Phase : std::uint8_t { watching, filling, ended };

  void fill_step();

  const DatasetConfig& config_;
  engine::ReportBuilder& report_builder_;
  Phase phase_;
  std::optional<Clock::time_point> since_;  // the end of the wait for the first batch
  double waited_ = 0;                       // since then
  std::size_t shard_ = 0;
  std::uint64_t offset_ = 0;
};

}  // namespace headrace::dataset
