// One pass over a dataset. An Epoch owns a Ring of records in device memory. Its Prefetcher fills
// the ring ahead of the consumer, and `next` gathers each batch from the ring with a kernel that
// shuffles and converts. order.hpp defines positions, blocks and windows.
#pragma once

#include <atomic>
#include <vector>

#include "dataset/cache_filler.hpp"
#include "dataset/prefetcher.hpp"
#include "model/tensor_read.hpp"

namespace headrace::dataset {

/// One rank's pass through one epoch. Only one thread at a time may call `next`; any thread may
/// call the other methods.
class Epoch {
 public:
  /// Starts reading once the work now queued on `stream` is done. With `fills_cache`, the bytes
  /// read stay in the page cache.
  Epoch(const DatasetConfig& config, const EpochPlan& plan, bool fills_cache, Stream stream);

  /// See Dataset::next.
  std::vector<Tensor> next(Stream stream);
  void stop() { prefetcher_.stop(); }

  std::uint64_t position() const { return prefetcher_.progress().position; }
  /// Whether the pass has delivered the rank's whole share, apart from a short last batch.
  bool delivered_whole_share() const { return position() - first_ + config_.batch > order_.size(); }
  DatasetReport report() const;

 private:
  Stream device_stream(Stream stream) const { return config_.device.is_host() ? nullptr : stream; }
  Ring make_ring() const;
  model::Allocated allocate_batch(std::uint64_t records, std::uint64_t batches);
  void wait_for(std::uint64_t position, Stream stream);
  std::unique_ptr<device::Fence> gather(std::uint64_t position, std::span<const Tensor> batch,
                                        Stream stream);
  void add_documents(std::vector<Tensor>& batch, std::uint64_t position, Stream stream);

  const DatasetConfig& config_;
  engine::Pipeline& pipeline_;
  engine::ReportBuilder report_builder_;
  const Order order_;
  const std::uint64_t first_;
  const std::uint64_t end_;
  const Ring ring_;
  std::vector<TensorInfo> batch_infos_;  // the tensors of the latest batch
  std::vector<Tensor> spare_tensors_;    // for whole batches of those
  std::atomic<std::uint64_t> batches_ = 0;
  std::atomic<double> waited_ = 0;
  std::atomic<double> filled_seconds_ = 0;
  CacheFiller cache_filler_;
  Prefetcher prefetcher_;  // last, so that it stops first
};

}  // namespace headrace::dataset
