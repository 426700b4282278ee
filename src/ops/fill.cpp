#include "fill.hpp"

#include <algorithm>

#include "fail.hpp"
#include "strides.hpp"
#include "text.hpp"

namespace headrace {
namespace {

// The first batch is small, so that reading starts at once; later ones grow with what has started.
constexpr std::uint64_t least_batch_bytes = 64 * MiB;
constexpr std::uint64_t most_batch_bytes = 1024 * MiB;
constexpr std::size_t most_batch_tensors = 2048;

}  // namespace

Fill::Fill(const FillContext& context, Pipeline& pipeline, Selection selection, Stream stream)
    : context_(context),
      device_(pipeline.device()),
      selection_(std::move(selection)),
      transfer_(pipeline, context.tally, {Direction::read, context.options.require, stream}) {
  for (std::size_t part = 0; part < selection_.parts.size(); ++part) {
    if (part == 0 || &store_of(part) != &store_of(part - 1)) transfer_.admit(store_of(part));
  }
}

Store& Fill::store_of(std::size_t part) const {
  return *context_.model.place(selection_.parts[part].tensor).store;
}

void Fill::check_room() const {
  const std::uint64_t needed = selection_.bytes();
  std::uint64_t free = device_.free_bytes();
  if (needed > free && context_.options.allocator)
    free += context_.options.allocator->reusable_bytes();
  if (needed > free) fail_no_room(free);
}

void Fill::fail_no_room(std::uint64_t free) const {
  fail(ErrorKind::out_of_memory,
       "{}: does not fit on {}: {} is needed and {} is free; load fewer tensors, slices, or a "
       "smaller dtype",
       context_.model.name(), to_string(device_.traits().id), format_bytes(selection_.bytes()),
       format_bytes(free));
}

void Fill::start(const Poll& poll) {
  if (context_.options.allocator) context_.options.allocator->admit(selection_.results);
  targets_.reserve(selection_.parts.size());
  start_batches(poll);
}

void Fill::start(std::vector<Tensor> targets, const Poll& poll) {
  targets_ = std::move(targets);
  start_batches(poll);
}

void Fill::start_batches(const Poll& poll) {
  std::vector<Piece> pieces;
  for (std::size_t first = 0; first < selection_.parts.size();) {
    if (first > 0 && poll) poll();
    const std::size_t end = end_of_batch(first);
    if (targets_.size() < end) allocate_until(end);
    pieces.clear();
    for (std::size_t part = first; part < end; ++part) append_pieces(pieces, part);
    for (const Piece& piece : pieces) started_bytes_ += piece.bytes();
    transfer_.add(store_of(first), pieces);
    first = end;
  }
}

// A batch runs forward through one file.
std::size_t Fill::end_of_batch(std::size_t first) const {
  const std::uint64_t enough = std::clamp(started_bytes_, least_batch_bytes, most_batch_bytes);
  const std::size_t most = std::min(selection_.parts.size(), first + most_batch_tensors);
  std::uint64_t bytes = selection_.results[first].bytes();
  std::size_t end = first + 1;
  for (; end < most && bytes < enough; ++end) {
    if (&store_of(end) != &store_of(first) ||
        selection_.parts[end].tensor < selection_.parts[end - 1].tensor)
      break;
    bytes += selection_.results[end].bytes();
  }
  return end;
}

void Fill::allocate_until(std::size_t end) {
  const auto batch = std::span(selection_.results).subspan(targets_.size(), end - targets_.size());
  std::vector<Region> regions;
  try {
    if (context_.options.allocator) regions = context_.options.allocator->allocate(batch);
    if (regions.empty()) {
      for (const TensorInfo& tensor : batch) regions.push_back(device_.allocate(tensor.bytes()));
    }
  } catch (const std::bad_alloc&) {
    fail_no_room(started_bytes_ + device_.free_bytes());
  }
  for (std::size_t i = 0; i < batch.size(); ++i) {
    if (i >= regions.size() || regions[i].size < batch[i].bytes() ||
        (regions[i].data == nullptr && batch[i].bytes() > 0) ||
        regions[i].device != device_.traits().id) {
      fail(ErrorKind::argument, "the allocator gave tensor {} no region of {} bytes on {}",
           quote(batch[i].name), batch[i].bytes(), to_string(device_.traits().id));
    }
    targets_.push_back({batch[i].dtype, batch[i].shape, std::move(regions[i]), {}, 0});
  }
}

void Fill::append_pieces(std::vector<Piece>& pieces, std::size_t part) const {
  const auto& [tensor, ranges] = selection_.parts[part];
  const TensorInfo& stored = context_.model.tensors()[tensor];
  const Tensor& target = targets_[part];
  if (selection_.results[part].bytes() == 0) return;

  Piece box{
      .origin = context_.model.place(tensor).offset,
      .target = target.memory.data + target.offset,
      .transform = {addressable_dtype(stored.dtype), addressable_dtype(target.dtype), nullptr},
      .item = part};
  const Shape shape = addressable_shape(target.shape, target.dtype);
  const auto source_strides =
      dense_strides(addressable_shape(stored.shape, stored.dtype), box.transform.source_width());
  const auto target_strides =
      target.strides.empty() ? dense_strides(shape, box.transform.target_width()) : target.strides;
  std::vector<Axis> axes(shape.size());
  for (std::size_t d = 0; d < shape.size(); ++d) {
    const Range range = ranges.empty() ? Range{} : ranges[d];
    const auto stride = static_cast<std::uint64_t>(source_strides[d]);
    box.origin +=
        d + 1 < shape.size() ? range.start * stride : range.start * bit_width(stored.dtype) / 8;
    axes[d] = {shape[d], stride * range.step, target_strides[d]};
  }
  append_box(pieces, std::move(box), axes);
}

Engine engine_of(const LoadOptions& options) {
  return options.engine ? *options.engine : Engine::shared();
}

DeviceId device_of(const LoadOptions& options) {
  return options.device ? *options.device : DeviceId::current_gpu();
}

Poll progress_poll(const FillContext& context, std::uint64_t total) {
  if (!context.options.progress) return nullptr;
  return [context, total] { context.options.progress(context.tally.bytes(), total); };
}

}  // namespace headrace
