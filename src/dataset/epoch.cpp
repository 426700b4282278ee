#include "dataset/epoch.hpp"

#include <algorithm>

#include "model/tensor_read.hpp"
#include "node/system.hpp"
#include "telemetry/counters.hpp"
#include "util/error.hpp"

namespace headrace::dataset {
namespace {

model::Allocated allocate(const DatasetConfig& config, device::Device& device,
                          std::span<const TensorInfo> tensors, std::string_view what,
                          std::string_view option) {
  try {
    return model::allocate_tensors(tensors, config.options.allocator.get(), device);
  } catch (const std::bad_alloc&) {
    std::uint64_t bytes = 0;
    for (const TensorInfo& tensor : tensors) bytes += tensor.bytes();
    fail(ErrorKind::out_of_memory, "{} has no room for {} of {}; lower {}",
         to_string(config.device), format_bytes(bytes), what, option);
  }
}

engine::TransferConfig transfer_config_for(const DatasetConfig& config, std::uint64_t world_size,
                                           bool fills_cache) {
  const auto require = config.options.require;
  // Caching whole files is wasteful if ranks on other nodes read some of their blocks.
  const bool caches_all = (fills_cache || (require == Route::cached && config.fits_page_cache())) &&
                          world_size <= node::ranks_on_node();
  return {.require = require,
          .is_prefetch = true,
          .fills_cache = fills_cache,
          .caches_all = caches_all};
}

}  // namespace

Epoch::Epoch(const DatasetConfig& config, const EpochPlan& plan, bool fills_cache, Stream stream)
    : config_(config),
      pipeline_(Runtime::of(config.engine).pipeline(config.device)),
      order_(plan.order),
      first_(plan.first),
      end_(plan.end),
      ring_(make_ring()),
      // The fence delays reads: memory fresh from an allocator may still be in use by queued
      // kernels.
      prefetcher_({config.catalog, order_, ring_, pipeline_, report_builder_,
                   transfer_config_for(config, plan.world_size, fills_cache), first_, end_,
                   std::min(config.largest_batch, order_.size())},
                  pipeline_.device().capture({}, device_stream(stream))) {
  report_builder_.add_device(config.device, pipeline_.sizing().threads);
  config.catalog.describe(report_builder_);
}

Ring Epoch::make_ring() const {
  const std::uint64_t capacity = first_ < end_ ? config_.ring_capacity(order_) : 0;
  std::vector<TensorInfo> buffers;
  for (const Field& field : config_.catalog.fields())
    buffers.push_back({field.delivered.name, DType::u8, {capacity * field.bytes()}});
  return {capacity,
          allocate(config_, pipeline_.device(), buffers, "records read ahead", "memory_budget")
              .tensors};
}

std::vector<Tensor> Epoch::next(Stream stream) {
  const std::uint64_t begin = position();
  const std::uint64_t left = end_ - begin;
  if (left < (config_.options.drop_last ? config_.batch : 1)) return {};
  wait_for(begin + std::min(left, config_.batch), device_stream(stream));
  const std::uint64_t count = std::min({left, config_.largest_batch, prefetcher_.ready() - begin});

  if (batch_infos_.empty() || batch_infos_[0].shape[0] != count) {
    batch_infos_.clear();
    for (const Field& field : config_.catalog.fields()) {
      Shape& shape = batch_infos_.emplace_back(field.delivered).shape;
      shape.insert(shape.begin(), count);
    }
  }
  auto [batch, is_from_allocator] =
      allocate(config_, pipeline_.device(), batch_infos_, "a batch", "batch_size");
  auto fence = gather(begin, batch, device_stream(stream));
  // Memory that the engine allocated is not ordered by any stream, so wait for the gather here.
  if (fence && !is_from_allocator) std::exchange(fence, nullptr)->wait();
  prefetcher_.consumed(begin + count, std::move(fence));
  ++batches_;
  return std::move(batch);
}

// Waits for the records before `position`. Only the time in which the consumer's stream is idle
// counts as waiting, because a consumer that has run ahead of its GPU work loses nothing.
void Epoch::wait_for(std::uint64_t position, Stream stream) {
  if (prefetcher_.ready() >= position) return;
  const auto begun = Clock::now();
  const auto idle_since = std::make_shared<std::atomic<Clock::time_point>>(begun);
  if (device::Device& device = pipeline_.device(); !device.is_idle(stream)) {
    *idle_since = Clock::time_point::max();
    device.after(stream, [idle_since] { *idle_since = Clock::now(); });
  }
  const CancelScope scope(config_.options.poll);
  prefetcher_.wait_for(position);
  const auto now = Clock::now();
  const double starved = in_seconds(now - std::min(idle_since->load(), now));
  waited_ += starved;
  if (Runtime::of(config_.engine).settings().counters)
    telemetry::Counters::shared().count_wait(in_seconds(now - begun),
                                             config_.device.is_host() ? 0 : starved);
}

std::unique_ptr<device::Fence> Epoch::gather(std::uint64_t position, std::span<const Tensor> batch,
                                             Stream stream) {
  const std::uint64_t count = batch[0].shape[0];
  const std::vector<std::uint64_t> lasts = prefetcher_.lasts(position + count);
  std::vector<device::Gather> gathers;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    const Field& field = config_.catalog.fields()[i];
    if (field.bytes() == 0) continue;
    device::RecordGather& records =
        gathers.emplace_back(device::Gather{field.gather, field.normalizations, lasts}).records;
    records.ring = ring_.fields[i].memory.data;
    records.capacity = ring_.capacity;
    records.shuffle = order_.windows();
    records.first = position;
    records.count = count;
    records.target = batch[i].memory.data;
  }
  return pipeline_.device().gather(gathers, stream);
}

DatasetReport Epoch::report() const {
  const auto [position, io, read_ahead] = prefetcher_.progress();
  const double waited = waited_;
  DatasetReport report{report_builder_.report(), batches_, position - first_, waited};
  const double compute = report.compute_seconds = report.seconds - waited;
  report.io_seconds = io;
  const double shorter = std::min(compute, io);
  report.overlap_factor = shorter > 0 ? std::clamp((io - waited) / shorter, 0.0, 1.0) : 0;
  report.limit = io > compute ? "storage" : "compute";
  report.prefetch_bytes = read_ahead.depth() * config_.catalog.record_bytes();
  report.read_bytes = read_ahead.read() * config_.catalog.record_bytes();
  return report;
}

}  // namespace headrace::dataset
