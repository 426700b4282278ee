#include "pass.hpp"

#include <algorithm>

#include "allocation.hpp"
#include "counters.hpp"
#include "fail.hpp"

namespace headrace {
namespace {

Allocated allocate(const Course& course, Device& device, std::span<const TensorInfo> tensors,
                   std::string_view what, std::string_view option) {
  try {
    return allocate_tensors(tensors, course.options.allocator.get(), device);
  } catch (const std::bad_alloc&) {
    std::uint64_t bytes = 0;
    for (const TensorInfo& tensor : tensors) bytes += tensor.bytes();
    fail(ErrorKind::out_of_memory, "{} has no room for {} of {}; lower {}",
         to_string(course.device), format_bytes(bytes), what, option);
  }
}

Terms terms_for(const Course& course, std::uint64_t world_size, bool fills_cache) {
  const auto require = course.options.require;
  // Blocks that go to another node are not worth reading here.
  const bool caches_all = (fills_cache || (require == Route::cached && course.fits_page_cache())) &&
                          world_size <= ranks_on_node();
  return {.require = require,
          .is_prefetch = true,
          .fills_cache = fills_cache,
          .caches_all = caches_all};
}

}  // namespace

Pass::Pass(const Course& course, const PassPlan& plan, bool fills_cache, Stream stream)
    : course_(course),
      pipeline_(Runtime::of(course.engine).pipeline(course.device)),
      order_(plan.order),
      first_(plan.first),
      end_(plan.end),
      ring_(make_ring()),
      // A block fresh from an allocator may still be in use by queued kernels.
      feeder_({course.catalog, order_, ring_, pipeline_, tally_,
               terms_for(course, plan.world_size, fills_cache), first_, end_,
               std::min(course.largest_batch, order_.size())},
              pipeline_.device().capture({}, own(stream))) {
  tally_.used(course.device, pipeline_.sizing().threads);
  course.catalog.describe(tally_);
}

Ring Pass::make_ring() const {
  const std::uint64_t capacity = first_ < end_ ? course_.ring_capacity(order_) : 0;
  std::vector<TensorInfo> rooms;
  for (const Field& field : course_.catalog.fields())
    rooms.push_back({field.delivered.name, DType::u8, {capacity * field.bytes()}});
  return {
      capacity,
      allocate(course_, pipeline_.device(), rooms, "records read ahead", "memory_budget").tensors};
}

std::vector<Tensor> Pass::next(Stream stream) {
  const std::uint64_t begin = position();
  const std::uint64_t left = end_ - begin;
  if (left < (course_.options.drop_last ? course_.batch : 1)) return {};
  wait_for(begin + std::min(left, course_.batch), own(stream));
  const std::uint64_t count = std::min({left, course_.largest_batch, feeder_.ready() - begin});

  if (wanted_.empty() || wanted_[0].shape[0] != count) {
    wanted_.clear();
    for (const Field& field : course_.catalog.fields()) {
      Shape& shape = wanted_.emplace_back(field.delivered).shape;
      shape.insert(shape.begin(), count);
    }
  }
  auto [batch, is_lent] = allocate(course_, pipeline_.device(), wanted_, "a batch", "batch_size");
  auto fence = gather(begin, batch, own(stream));
  // Memory of the engine's own belongs to no stream.
  if (fence && !is_lent) std::exchange(fence, nullptr)->wait();
  feeder_.consumed(begin + count, std::move(fence));
  ++batches_;
  return std::move(batch);
}

// While its stream has work, a consumer that has merely run ahead loses nothing by waiting.
void Pass::wait_for(std::uint64_t position, Stream stream) {
  if (feeder_.ready() >= position) return;
  const auto begun = Clock::now();
  const auto idle_since = std::make_shared<std::atomic<Clock::time_point>>(begun);
  if (Device& device = pipeline_.device(); !device.is_idle(stream)) {
    *idle_since = Clock::time_point::max();
    device.after(stream, [idle_since] { *idle_since = Clock::now(); });
  }
  feeder_.wait_for(position, course_.options.poll);
  const auto now = Clock::now();
  const double starved = in_seconds(now - std::min(idle_since->load(), now));
  waited_ += starved;
  if (Runtime::of(course_.engine).settings().counters)
    Counters::shared().count_wait(in_seconds(now - begun), course_.device.is_host() ? 0 : starved);
}

std::unique_ptr<Fence> Pass::gather(std::uint64_t position, std::span<const Tensor> batch,
                                    Stream stream) {
  const std::uint64_t count = batch[0].shape[0];
  const std::vector<std::uint64_t> lasts = feeder_.lasts(position + count);
  std::vector<Gather> gathers;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    const Field& field = course_.catalog.fields()[i];
    if (field.bytes() == 0) continue;
    RecordGather& how = gathers.emplace_back(Gather{field.gather, field.normals, lasts}).records;
    how.ring = ring_.fields[i].memory.data;
    how.capacity = ring_.capacity;
    how.shuffle = order_.windows();
    how.first = position;
    how.count = count;
    how.target = batch[i].memory.data;
  }
  return pipeline_.device().gather(gathers, stream);
}

DatasetReport Pass::report() const {
  const auto [position, io, lookahead] = feeder_.progress();
  const double waited = waited_;
  DatasetReport report{tally_.report(), batches_, position - first_, waited};
  const double compute = report.compute_seconds = report.seconds - waited;
  report.io_seconds = io;
  const double shorter = std::min(compute, io);
  report.overlap_factor = shorter > 0 ? std::clamp((io - waited) / shorter, 0.0, 1.0) : 0;
  report.limit = io > compute ? "storage" : "compute";
  report.prefetch_bytes = lookahead.depth() * course_.catalog.record_bytes();
  report.read_bytes = lookahead.read() * course_.catalog.record_bytes();
  return report;
}

}  // namespace headrace
