#include "model/tensor_read.hpp"

#include <algorithm>
#include <unordered_map>

#include "device/overflow.hpp"
#include "engine/strides.hpp"
#include "format/names.hpp"
#include "node/memory.hpp"
#include "storage/cache/node_cache.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::model {
namespace {

// The first batch is small, so that reading starts at once; later ones grow with what has started.
constexpr std::uint64_t min_batch_bytes = 64 * MiB;
constexpr std::uint64_t max_batch_bytes = 1024 * MiB;
constexpr std::size_t max_batch_tensors = 2048;

// Aligns the next tensor as cudaMalloc does, and for DMA unless the tensors are small.
std::uint64_t padded(std::uint64_t bytes) {
  return align_up(bytes, bytes < 64 * KiB ? 512 : 4 * KiB);
}

std::vector<Region> allocate_on(device::Device& device, std::span<const TensorInfo> wanted) {
  struct OfOneSize {
    std::uint64_t left = 0;  // tensors that have no region yet
    Region rest;             // of the latest allocation
  };
  std::unordered_map<std::uint64_t, OfOneSize> by_size;
  for (const TensorInfo& tensor : wanted) ++by_size[tensor.bytes()].left;
  std::vector<Region> regions;
  regions.reserve(wanted.size());
  for (const TensorInfo& tensor : wanted) {
    const std::uint64_t bytes = tensor.bytes();
    auto& [left, rest] = by_size[bytes];
    const std::uint64_t step = padded(bytes);
    if (rest.size == 0) {
      const std::uint64_t count = std::min(left, sharing_one_allocation(device, bytes));
      rest = device.allocate((count - 1) * step + bytes);
    }
    regions.push_back(rest.subrange(0, bytes));
    rest = rest.size > bytes ? rest.subrange(step, rest.size - step) : Region();
    --left;
  }
  return regions;
}

}  // namespace

std::uint64_t cache_footprint(const ModelReader& model) {
  const std::vector<TensorInfo>& tensors = model.tensors();
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : tensors) bytes += tensor.bytes();
  const auto numbered =
      format::NumberedName::parse(std::filesystem::path(model.name()).filename().native());
  if (!numbered || numbered->count == 0 || numbered->count > UINT16_MAX || tensors.empty())
    return bytes;
  const auto first = model.places(0);
  const auto last = model.places(tensors.size() - 1);
  if (first.empty() || last.empty() || first.front().file != last.back().file) return bytes;
  return bytes * numbered->count;
}

TensorRead::TensorRead(const ReadContext& context, Selection selection, ReadDestination destination)
    : context_(context),
      pipeline_(context.model.runtime().pipeline(destination.device)),
      allocator_(std::move(destination.allocator)),
      selection_(std::move(selection)),
      verifiers_(selection_.size()),
      transfer_(pipeline_, context.report_builder, transfer_config(destination.stream)) {
  std::vector<const ModelReader::Place*> needed;
  for (const Subtensor& wanted : selection_.subtensors) {
    for (const ModelReader::Place& place : context_.model.places(wanted.tensor)) {
      if (overlaps(wanted, place)) needed.push_back(&place);
    }
  }
  context_.model.open(needed);
  for (const ModelReader::Place* place : needed) {
    const Shard& shard = place->shard();
    const std::string& name = shard.entries[place->entry].info.name;
    if (shard.faults.contains(name)) fail_unreadable(shard.name(), name, shard.faults.at(name));
    if (shards_.insert(&shard).second) transfer_.admit(*shard.store, shard.frames.get());
    if (shard.frames) decoder_bytes_ = pipeline_.codec_scratch().size();
  }
}

engine::TransferConfig TensorRead::transfer_config(Stream stream) const {
  // The page cache may have half of the memory that new tensors leave, so those count for half.
  const auto footprint = [this] {
    const std::uint64_t bytes = cache_footprint(context_.model);
    return allocates_on_host_ ? bytes + bytes / 2 : bytes;
  };
  return {.require = context_.options.require,
          .stream = stream,
          .cache_footprint = footprint,
          .expected_bytes = selection_.bytes()};
}

void TensorRead::wait(std::optional<std::size_t> item) {
  try {
    transfer_.wait(item);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::checksum) throw;
    for (const Shard* shard : shards_) storage::cache::discard_weak_copy(*shard->store);
    throw;
  }
  for (const auto& verifiers :
       item ? std::span(verifiers_).subspan(*item, 1) : std::span(verifiers_)) {
    for (const ChecksumVerifier& verifier : verifiers) verifier.check_complete();
  }
  if (!item) check_overflow();
}

const TensorInfo& TensorRead::stored(std::size_t item) const {
  return context_.model.tensors()[selection_.subtensors[item].tensor];
}

bool TensorRead::narrows(std::size_t item) const {
  return device::can_overflow(stored(item).dtype, targets_[item].dtype);
}

void TensorRead::check_overflow() const {
  if (!overflow_ || *overflow_ == 0) return;
  for (std::size_t item = 0; item < targets_.size(); ++item) {
    const engine::Footprint target =
        engine::check_tensor(Direction::read, stored(item).name, targets_[item]);
    if (narrows(item) && target.begin <= *overflow_ && *overflow_ < target.end)
      fail_overflow(context_.model, stored(item), targets_[item].dtype);
  }
}

void TensorRead::check_room() {
  const std::uint64_t needed = selection_.bytes();
  std::uint64_t free = pipeline_.device().free_bytes();
  // The GPU decoder can do without its memory, so if room is short the tensors are allocated before
  // it takes any. The extra half allows for an allocator's rounding.
  allocates_first_ = decoder_bytes_ > 0 && needed + needed / 2 + decoder_bytes_ > free;
  if (needed > free && allocator_) free += allocator_->reusable_bytes();
  if (needed > free) fail_no_room(free);
}

void TensorRead::fail_no_room(std::uint64_t free) const {
  fail(ErrorKind::out_of_memory,
       "{}: does not fit on {}: {} is needed and {} is free{}; load fewer tensors, slices, or "
       "a smaller dtype",
       context_.model.name(), to_string(pipeline_.device().traits().id),
       format_bytes(selection_.bytes()), format_bytes(free),
       pipeline_.device().traits().id.is_host() ? ", as " + node::host_memory_limit() : "");
}

void TensorRead::start() {
  if (allocator_) allocator_->admit(selection_.results);
  targets_.reserve(selection_.size());
  allocates_on_host_ = pipeline_.device().traits().id.is_host();
  if (allocates_first_) allocate_until(selection_.size());
  start_batches();
}

void TensorRead::start(std::vector<Tensor> targets) {
  targets_ = std::move(targets);
  for (std::size_t item = 0; item < targets_.size() && !overflow_; ++item) {
    if (!context_.options.dtype && narrows(item))
      overflow_ = pipeline_.device().make_overflow_flag();
  }
  start_batches();
}

void TensorRead::start_batches() {
  for (std::size_t first = 0; first < selection_.size();) {
    if (first > 0) check_cancelled();
    const std::size_t end = end_of_batch(first);
    if (targets_.size() < end) allocate_until(end);
    PiecesByShard pieces;
    for (std::size_t item = first; item < end; ++item) add_item(pieces, item);
    pieces.start(transfer_);
    first = end;
  }
}

// A batch ends when it is large enough, or where the selection goes back in the model.
std::size_t TensorRead::end_of_batch(std::size_t first) const {
  const std::uint64_t enough = std::clamp(started_bytes_, min_batch_bytes, max_batch_bytes);
  const std::size_t limit = std::min(selection_.size(), first + max_batch_tensors);
  std::uint64_t bytes = selection_.results[first].bytes();
  std::size_t end = first + 1;
  for (; end < limit && bytes < enough; ++end) {
    if (selection_.subtensors[end].tensor < selection_.subtensors[end - 1].tensor) break;
    bytes += selection_.results[end].bytes();
  }
  return end;
}

void TensorRead::allocate_until(std::size_t end) {
  const auto batch = std::span(selection_.results).subspan(targets_.size(), end - targets_.size());
  try {
    Allocated made = allocate_tensors(batch, allocator_.get(), pipeline_.device());
    std::ranges::move(made.tensors, std::back_inserter(targets_));
  } catch (const std::bad_alloc&) {
    fail_no_room(started_bytes_ + pipeline_.device().free_bytes());
  }
}

void TensorRead::add_item(PiecesByShard& all, std::size_t item) {
  const Subtensor& wanted = selection_.subtensors[item];
  const std::uint64_t bytes = selection_.results[item].bytes();
  if (bytes == 0) return;
  started_bytes_ += bytes;
  std::vector<device::Piece> pieces;
  for (const ModelReader::Place& place : context_.model.places(wanted.tensor)) {
    if (!overlaps(wanted, place)) continue;
    pieces.clear();
    append_pieces(pieces, stored(item), wanted, place, targets_[item]);
    for (device::Piece& piece : pieces) {
      piece.item = item;
      piece.transform.overflow = overflow_.get();
    }
    const Shard& shard = place.shard();
    if (shard.needs_checks()) {
      verifiers_[item]
          .emplace_front(shard, place.entry, stored(item).name)
          .append(all.of(shard), pieces);
    } else {
      std::ranges::move(pieces, std::back_inserter(all.of(shard)));
    }
  }
}

std::uint64_t sharing_one_allocation(const device::Device& device, std::uint64_t bytes) {
  if (device.traits().id.is_host() || padded(bytes) - bytes >= bytes / 16) return 1;
  return std::clamp<std::uint64_t>(64 * MiB / bytes, 1, 16);
}

Allocated allocate_tensors(std::span<const TensorInfo> wanted, Allocator* allocator,
                           device::Device& device) {
  std::vector<Region> regions;
  if (allocator != nullptr) regions = allocator->allocate(wanted);
  Allocated made{{}, !regions.empty()};
  if (!made.is_from_allocator) regions = allocate_on(device, wanted);
  made.tensors.reserve(wanted.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const std::uint64_t bytes = wanted[i].bytes();
    if (i >= regions.size() || regions[i].size < bytes ||
        (regions[i].data == nullptr && bytes > 0) || regions[i].device != device.traits().id) {
      fail(ErrorKind::argument, "the allocator gave tensor {} no region of {} bytes on {}",
           quote(wanted[i].name), bytes, to_string(device.traits().id));
    }
    made.tensors.push_back({wanted[i].dtype, wanted[i].shape, std::move(regions[i]), {}, 0});
  }
  return made;
}

void fail_overflow(const ModelReader& model, const TensorInfo& stored, DType target) {
  fail(ErrorKind::mismatch,
       "{}: tensor {} is {}, and holds a value that overflows {}; use a wider dtype for its target",
       model.name(), quote(stored.name), to_string(stored.dtype), to_string(target));
}

ReadDestination destination_of(const LoadOptions& options) {
  return {options.device ? *options.device : DeviceId::current_gpu(), options.stream,
          options.allocator};
}

CancelScope progress_scope(const ReadContext& context, std::uint64_t total) {
  std::function<void()> check;
  if (context.options.progress)
    check = [context, total] { context.options.progress(context.report_builder.bytes(), total); };
  return CancelScope(std::move(check));
}

}  // namespace headrace::model
