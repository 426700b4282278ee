#pragma once

#include <atomic>
#include <vector>

#include "cursor.hpp"
#include "feeder.hpp"

namespace headrace {

/// One rank's way through one epoch. One thread at a time calls `next`; any may call the rest.
class Pass {
 public:
  /// Starts reading after the work now on the stream. With `fills_cache`, what it reads stays in
  /// the page cache.
  Pass(const Course& course, const PassPlan& plan, bool fills_cache, Stream stream);

  /// As Dataset's.
  std::vector<Tensor> next(Stream stream);
  void stop() { feeder_.stop(); }

  std::uint64_t position() const { return feeder_.progress().position; }
  /// Whether it has delivered all of the rank's part, but for a short last batch.
  bool took_whole_part() const { return position() - first_ + course_.batch > order_.size(); }
  DatasetReport report() const;

 private:
  Stream own(Stream stream) const { return course_.device.is_host() ? nullptr : stream; }
  Ring make_ring() const;
  void wait_for(std::uint64_t position, Stream stream);
  std::unique_ptr<Fence> gather(std::uint64_t position, std::span<const Tensor> batch,
                                Stream stream);

  const Course& course_;
  Pipeline& pipeline_;
  Tally tally_;
  const Order order_;
  const std::uint64_t first_;
  const std::uint64_t end_;
  const Ring ring_;
  std::vector<TensorInfo> wanted_;  // of the latest batch
  std::atomic<std::uint64_t> batches_ = 0;
  std::atomic<double> waited_ = 0;
  Feeder feeder_;  // last, so that it stops first
};

}  // namespace headrace
