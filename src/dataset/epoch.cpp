#include "dataset/epoch.hpp"

#include <algorithm>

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
      cache_filler_(config, plan, report_builder_),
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
  return {
      capacity,
      allocate(config_, pipeline_.device(), buffers, "records read ahead", "memory_budget").tensors,
      decltype(Ring::documents)(config_.options.documents ? capacity : 0)};
}

std::vector<Tensor> Epoch::next(Stream stream) {
  const std::uint64_t begin = position();
  const std::uint64_t left = end_ - begin;
  if (left < (config_.options.drop_last ? config_.batch : 1)) return {};
  wait_for(begin + std::min(left, config_.batch), device_stream(stream));
  const std::uint64_t count = std::min({left, config_.largest_batch, prefetcher_.ready() - begin});

  auto [batch, is_from_allocator] = allocate_batch(count, left / count);
  if (config_.options.documents) add_documents(batch, begin, device_stream(stream));
  auto fence = gather(begin, batch, device_stream(stream));
  // Memory that the engine allocated is not ordered by any stream, so wait for the gather here.
  if (fence && !is_from_allocator) std::exchange(fence, nullptr)->wait();
  prefetcher_.consumed(begin + count, std::move(fence));
  ++batches_;
  return std::move(batch);
}

// Unless the caller manages memory, this also allocates some of the `batches - 1` later ones.
model::Allocated Epoch::allocate_batch(std::uint64_t records, std::uint64_t batches) {
  device::Device& device = pipeline_.device();
  if (batch_infos_.empty() || batch_infos_[0].shape[0] != records) {
    batch_infos_.clear();
    spare_tensors_.clear();
    for (const Field& field : config_.catalog.fields()) {
      Shape& shape = batch_infos_.emplace_back(field.delivered).shape;
      shape.insert(shape.begin(), records);
    }
  }
  const DatasetOptions& options = config_.options;
  if (options.allocator || options.memory_budget || config_.largest_batch > config_.batch)
    return allocate(config_, device, batch_infos_, "a batch", "batch_size");
  if (spare_tensors_.empty()) {
    for (const TensorInfo& tensor : batch_infos_)
      batches = std::min(batches, model::sharing_one_allocation(device, tensor.bytes()));
    std::vector<TensorInfo> infos;
    for (; batches > 0; --batches) std::ranges::copy(batch_infos_, std::back_inserter(infos));
    spare_tensors_ = allocate(config_, device, infos, "batches", "batch_size").tensors;
  }
  const auto first = spare_tensors_.end() - std::ssize(batch_infos_);
  model::Allocated batch{{first, spare_tensors_.end()}};
  spare_tensors_.erase(first, spare_tensors_.end());
  return batch;
}

// Waits for the records before `position`. Only the time in which the consumer's stream is idle
// counts as waiting, because a consumer that has run ahead of its GPU work loses nothing.
void Epoch::wait_for(std::uint64_t position, Stream stream) {
  if (prefetcher_.ready() >= position && !cache_filler_.is_filling()) return;
  const auto begun = Clock::now();
  const auto idle_since = std::make_shared<std::atomic<Clock::time_point>>(begun);
  if (device::Device& device = pipeline_.device(); !device.is_idle(stream)) {
    *idle_since = Clock::time_point::max();
    device.after(stream, [idle_since] { *idle_since = Clock::now(); });
  }
  const CancelScope scope(config_.options.poll);
  prefetcher_.wait_for(position);
  const auto idle_seconds = [&](Clock::time_point end) {
    return in_seconds(end - std::min(idle_since->load(), end));
  };
  const auto arrived = Clock::now();
  // Late in an epoch, filling would read more than the rest of the epoch does.
  if (end_ - position > order_.size() / 4) cache_filler_.add_wait(idle_seconds(arrived));
  if (cache_filler_.is_filling()) {
    prefetcher_.pause();
    cache_filler_.fill_some();
    filled_seconds_ += in_seconds(Clock::now() - arrived);
  }
  const auto now = Clock::now();
  const double starved = idle_seconds(now);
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
  for (std::size_t i = 0; i < ring_.fields.size(); ++i) {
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

void Epoch::add_documents(std::vector<Tensor>& batch, std::uint64_t position, Stream stream) {
  const std::uint64_t count = batch[0].shape[0];
  const std::uint64_t length = batch[0].shape[1];
  if (count * length > INT32_MAX)
    fail(ErrorKind::argument, "with documents, a batch must have under 2^31 tokens");
  std::vector<std::int32_t> offsets{0};
  std::int64_t longest = 0;
  const auto add = [&](std::uint64_t offset) {
    longest = std::max(longest, static_cast<std::int64_t>(offset) - offsets.back());
    offsets.push_back(static_cast<std::int32_t>(offset));
  };
  for (std::uint64_t i = 0; i < count; ++i) {
    const std::uint64_t place = order_.windows().source_of(position + i) % ring_.capacity;
    for (const std::uint32_t start : ring_.documents[place]) add(i * length + start);
    add((i + 1) * length);
  }
  const TensorInfo info{"cu_seqlens", DType::i32, {offsets.size()}};
  const Region memory =
      batch
          .emplace_back(
              allocate(config_, pipeline_.device(), {&info, 1}, "a batch", "batch_size").tensors[0])
          .memory;
  // A copy from pageable memory has taken its bytes by the time that it is queued.
  const device::Capture upload{
      {{memory.data, info.bytes()}, 0, false, !memory.device.is_host()},
      {{0, reinterpret_cast<std::byte*>(offsets.data()), {}, 0, info.bytes()}}};
  pipeline_.device().capture({&upload, 1}, stream);
  const auto scalar = std::make_shared<std::int64_t>(longest);
  batch.push_back({DType::i64, {}, {reinterpret_cast<std::byte*>(scalar.get()), 8, {}, scalar}});
}

DatasetReport Epoch::report() const {
  const auto [position, read_seconds, read_ahead] = prefetcher_.progress();
  const double waited = waited_;
  DatasetReport report{report_builder_.report(), batches_, position - first_, waited};
  const double compute = report.compute_seconds = report.seconds - waited;
  const double io = report.io_seconds = std::min(report.seconds, read_seconds + filled_seconds_);
  const double shorter = std::min(compute, io);
  report.overlap_factor = shorter > 0 ? std::clamp((io - waited) / shorter, 0.0, 1.0) : 0;
  report.limit = io > compute ? "storage" : "compute";
  report.prefetch_bytes = read_ahead.depth() * config_.catalog.record_bytes();
  report.read_bytes = read_ahead.read() * config_.catalog.record_bytes();
  return report;
}

}  // namespace headrace::dataset
