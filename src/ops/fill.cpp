#include "fill.hpp"

#include <algorithm>
#include <unordered_set>

#include "allocation.hpp"
#include "fail.hpp"
#include "headrace/detail/memory.hpp"
#include "overflow.hpp"
#include "overlap.hpp"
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
      checks_(selection_.parts.size()),
      transfer_(pipeline, context.tally, {Direction::read, context.options.require, stream}) {
  std::vector<const Model::Place*> needed;
  for (const Part& part : selection_.parts) {
    for (const Model::Place& place : context_.model.places(part.tensor)) {
      if (needs(part, place)) needed.push_back(&place);
    }
  }
  context_.model.open(needed);
  std::unordered_set<const Shard*> admitted;
  for (const Model::Place* place : needed) {
    const Shard& shard = place->shard();
    if (admitted.insert(&shard).second) transfer_.admit(*shard.store, shard.frames.get());
    if (shard.frames) decoder_bytes_ = pipeline.decoder_bytes();
  }
}

void Fill::wait(const Poll& poll, std::optional<std::size_t> part) {
  transfer_.wait(poll, part);
  for (const auto& checks : part ? std::span(checks_).subspan(*part, 1) : std::span(checks_)) {
    for (const Check& check : checks) check.check_settled();
  }
  if (!part) check_overflow();
}

bool Fill::narrows(std::size_t part) const {
  return can_overflow(context_.model.tensors()[selection_.parts[part].tensor].dtype,
                      targets_[part].dtype);
}

void Fill::check_overflow() const {
  if (!overflow_ || *overflow_ == 0) return;
  for (std::size_t part = 0; part < targets_.size(); ++part) {
    const TensorInfo& stored = context_.model.tensors()[selection_.parts[part].tensor];
    const Footprint target = check_tensor(Direction::read, stored.name, targets_[part]);
    if (narrows(part) && target.begin <= *overflow_ && *overflow_ < target.end)
      fail_overflow(context_.model, stored, targets_[part].dtype);
  }
}

void Fill::check_room() {
  const std::uint64_t needed = selection_.bytes();
  std::uint64_t free = device_.free_bytes();
  // The decoder can do without its memory, so it must not take that of later tensors. The half is
  // for an allocator's rounding.
  allocates_first_ = decoder_bytes_ > 0 && needed + needed / 2 + decoder_bytes_ > free;
  if (needed > free && context_.options.allocator)
    free += context_.options.allocator->reusable_bytes();
  if (needed > free) fail_no_room(free);
}

void Fill::fail_no_room(std::uint64_t free) const {
  fail(ErrorKind::out_of_memory,
       "{}: does not fit on {}: {} is needed and {} is free{}; load fewer tensors, slices, or "
       "a smaller dtype",
       context_.model.name(), to_string(device_.traits().id), format_bytes(selection_.bytes()),
       format_bytes(free),
       device_.traits().id.is_host() ? ", as " + detail::host_memory_limit() : "");
}

void Fill::start(const Poll& poll) {
  if (context_.options.allocator) context_.options.allocator->admit(selection_.results);
  targets_.reserve(selection_.parts.size());
  if (allocates_first_) allocate_until(selection_.parts.size());
  start_batches(poll);
}

void Fill::start(std::vector<Tensor> targets, const Poll& poll) {
  targets_ = std::move(targets);
  for (std::size_t part = 0; part < targets_.size() && !overflow_; ++part) {
    if (!context_.options.dtype && narrows(part)) overflow_ = device_.make_overflow_flag();
  }
  start_batches(poll);
}

void Fill::start_batches(const Poll& poll) {
  for (std::size_t first = 0; first < selection_.parts.size();) {
    if (first > 0 && poll) poll();
    const std::size_t end = end_of_batch(first);
    if (targets_.size() < end) allocate_until(end);
    PiecesByShard pieces;
    for (std::size_t part = first; part < end; ++part) append_pieces(pieces, part);
    pieces.start(transfer_);
    first = end;
  }
}

// A batch runs forward through the model.
std::size_t Fill::end_of_batch(std::size_t first) const {
  const std::uint64_t enough = std::clamp(started_bytes_, least_batch_bytes, most_batch_bytes);
  const std::size_t most = std::min(selection_.parts.size(), first + most_batch_tensors);
  std::uint64_t bytes = selection_.results[first].bytes();
  std::size_t end = first + 1;
  for (; end < most && bytes < enough; ++end) {
    if (selection_.parts[end].tensor < selection_.parts[end - 1].tensor) break;
    bytes += selection_.results[end].bytes();
  }
  return end;
}

void Fill::allocate_until(std::size_t end) {
  const auto batch = std::span(selection_.results).subspan(targets_.size(), end - targets_.size());
  try {
    Allocated made = allocate_tensors(batch, context_.options.allocator.get(), device_);
    std::ranges::move(made.tensors, std::back_inserter(targets_));
  } catch (const std::bad_alloc&) {
    fail_no_room(started_bytes_ + device_.free_bytes());
  }
}

void Fill::append_pieces(PiecesByShard& all, std::size_t part) {
  const Part& wanted = selection_.parts[part];
  const TensorInfo& stored = context_.model.tensors()[wanted.tensor];
  const std::uint64_t bytes = selection_.results[part].bytes();
  if (bytes == 0) return;
  started_bytes_ += bytes;
  std::vector<Piece> pieces;
  for (const Model::Place& place : context_.model.places(wanted.tensor)) {
    if (!needs(wanted, place)) continue;
    pieces.clear();
    append_overlap(pieces, stored, wanted, place, targets_[part]);
    for (Piece& piece : pieces) {
      piece.item = part;
      piece.transform.overflow = overflow_.get();
    }
    const Shard& shard = place.shard();
    if (shard.needs_checks()) {
      checks_[part].emplace_front(shard, place.entry, stored.name).append(all.of(shard), pieces);
    } else {
      std::ranges::move(pieces, std::back_inserter(all.of(shard)));
    }
  }
}

void fail_overflow(const Model& model, const TensorInfo& stored, DType target) {
  fail(ErrorKind::mismatch,
       "{}: tensor {} is {}, and holds a value that overflows {}; use a wider dtype for its target",
       model.name(), quote(stored.name), to_string(stored.dtype), to_string(target));
}

DeviceId device_of(const LoadOptions& options) {
  return options.device ? *options.device : DeviceId::current_gpu();
}

Poll progress_poll(const FillContext& context, std::uint64_t total) {
  if (!context.options.progress) return nullptr;
  return [context, total] { context.options.progress(context.tally.bytes(), total); };
}

}  // namespace headrace
