#include "model/prefetch.hpp"

#include <algorithm>
#include <numeric>

#include "device/convert.hpp"

namespace headrace::model {
namespace {

// Where the order is unknown: two requests in a row may be just a weight and its bias.
constexpr std::size_t min_run_length = 3;
// Where the order is known: small tensors start together up to this size, and so share their reads.
// One batch's memory is freed only when none of its tensors is waited for any more.
constexpr std::uint64_t known_order_batch_bytes = 32 * MiB;
// Where the order is known: several threads may ask for items this far out of order.
constexpr std::size_t max_lateness = 16;

ReadContext own_context(const ModelReader& model) {
  return {model, model.options(), model.report_builder()};
}

std::shared_ptr<TensorRead> start_read(const ModelReader& model, Selection selection,
                                       const ReadDestination& destination) {
  auto read = std::make_shared<TensorRead>(own_context(model), std::move(selection), destination);
  // The prefetcher's lock may be held, and a check for cancellation can run the user's code.
  const auto scope = CancelScope::uninterruptible();
  read->start();
  return read;
}

Tensor finish_read(const ModelReader& model, TensorRead& read, std::size_t item) {
  const auto scope = progress_scope(own_context(model), 0);
  read.wait(item);
  return read.take(item);
}

Selection whole_tensors(const ModelReader& model) {
  Selection selection;
  for (std::size_t tensor = 0; tensor < model.tensors().size(); ++tensor) {
    const TensorInfo& stored = model.tensors()[tensor];
    if (model.fault_of(stored.name) == nullptr) {
      selection.add(model, tensor, {}, model.options().dtype);
    } else {
      selection.add({tensor}, stored);  // it keeps its number, and reading it fails
    }
  }
  return selection;
}

// What the pipeline's own slots leave of the scratch budget.
std::uint64_t spare_scratch(Runtime& runtime, DeviceId device) {
  const engine::Sizing& sizing = runtime.pipeline(device).sizing();
  return runtime.settings().scratch_budget - (2 + sizing.device_slots) * sizing.slot_size;
}

}  // namespace

TensorPrefetcher::Order::Order(const Selection& selection, bool by_name)
    : items(selection.size()), positions(selection.size()) {
  std::iota(items.begin(), items.end(), 0);
  if (by_name) {
    std::ranges::sort(
        items, {}, [&](std::size_t item) -> const auto& { return selection.results[item].name; });
  }
  for (std::size_t i = 0; i < items.size(); ++i) positions[items[i]] = i;
}

TensorPrefetcher::TensorPrefetcher(const ModelReader& model, Selection items, std::uint64_t budget)
    : model_(model),
      items_(std::move(items)),
      knows_order_(true),
      budget_(budget),
      orders_{Order(items_, false)},
      held_bytes_(own_held_bytes_) {}

TensorPrefetcher::TensorPrefetcher(const ModelReader& model, DeviceId device)
    : model_(model),
      items_(whole_tensors(model)),
      knows_order_(false),
      budget_(spare_scratch(model.runtime(), device)),
      orders_{Order(items_, true), Order(items_, false)},
      held_bytes_(model.runtime().read_ahead_bytes(device)) {}

Tensor TensorPrefetcher::take(std::size_t item, const ReadDestination& destination,
                              std::optional<DType> dtype) {
  const DType own = items_.results.at(item).dtype;
  const DType wanted = device::is_cast_source(own) ? dtype.value_or(own) : own;
  const Started started = claim(item, destination, wanted);
  try {
    return finish_read(model_, *started.read, started.index);
  } catch (const Error&) {
    // An early read holds other tensors too, and the fault may lie with one of those.
    if (!started.is_early) throw;
  }
  Selection alone;
  add_item(alone, item, wanted);
  return read_tensor(model_, std::move(alone), destination);
}

void TensorPrefetcher::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  end_run();
}

// Returns the item's read, which starts now unless a suitable one started early.
TensorPrefetcher::Started TensorPrefetcher::claim(std::size_t item,
                                                  const ReadDestination& destination, DType dtype) {
  const std::lock_guard lock(mutex_);
  std::optional<Started> started = remove_early(item);
  // An allocator may tie memory to a stream, so a request on another stream begins another run.
  const bool is_suitable = started && started->result().dtype == dtype &&
                           started->device == destination.device &&
                           started->allocator == destination.allocator.get() &&
                           (knows_order_ || destination.stream == destination_.stream);
  if (knows_order_) {
    follow_known_order(item);
  } else if (!is_suitable) {
    detect_order(item, destination.stream);
  }
  destination_ = destination;
  if (!is_suitable) {
    started.reset();
    Selection alone;
    add_item(alone, item, dtype);
    started = Started{start_read(model_, std::move(alone), destination)};
  }
  last_item_ = item;
  ++dtype_counts_[items_.results[item].dtype][dtype];
  ++run_length_;
  run_bytes_ += started->result().bytes();
  if (!is_closed_ && order_ != nullptr && (knows_order_ || run_length_ >= min_run_length)) top_up();
  return std::move(*started);
}

std::optional<TensorPrefetcher::Started> TensorPrefetcher::remove_early(std::size_t item) {
  auto node = early_.extract(item);
  if (!node) return std::nullopt;
  release(node.mapped().result().bytes());
  return std::move(node.mapped());
}

// Drops what the caller has skipped.
void TensorPrefetcher::follow_known_order(std::size_t item) {
  while (!early_.empty() && early_.begin()->first + max_lateness < item)
    remove_early(early_.begin()->first);
  order_ = orders_.data();
  frontier_ = std::max(frontier_, item + 1);
}

// For an item that was not read early: it continues the run, or else begins another.
void TensorPrefetcher::detect_order(std::size_t item, Stream stream) {
  const bool is_same_stream = stream == destination_.stream;
  if (order_ == nullptr || order_->positions[item] != frontier_ || !is_same_stream) {
    end_run();
    const auto order = std::ranges::find_if(orders_, [&](const Order& candidate) {
      return last_item_ && candidate.positions[item] == candidate.positions[*last_item_] + 1;
    });
    if (order != orders_.end() && is_same_stream) {
      order_ = &*order;
      run_length_ = 1;
    }
  }
  if (order_ != nullptr) frontier_ = order_->positions[item] + 1;
}

void TensorPrefetcher::top_up() {
  const std::uint64_t window = knows_order_ ? budget_ : std::min(budget_, run_bytes_);
  const std::uint64_t batch_bytes = knows_order_ ? known_order_batch_bytes : UINT64_MAX;
  // Waiting for some room keeps the batches large.
  if (early_bytes_ > window - std::min(batch_bytes, window / 4)) return;
  try {
    while (true) {
      const std::size_t first = frontier_;
      Selection batch = next_batch(window, batch_bytes);
      if (batch.size() == 0) return;
      const auto read = start_read(model_, std::move(batch), destination_);
      for (std::size_t i = 0; first + i < frontier_; ++i) {
        early_[order_->items[first + i]] = {read, i, true, destination_.device,
                                            destination_.allocator.get()};
      }
    }
  } catch (const Error&) {
    end_run();  // nobody has asked for these yet; whoever does will get the error
  } catch (...) {
    end_run();
    throw;
  }
}

// Takes items from the frontier while they fit the window and the budget, and reserves their bytes.
Selection TensorPrefetcher::next_batch(std::uint64_t window, std::uint64_t batch_bytes) {
  Selection batch;
  const std::uint64_t before = early_bytes_;
  for (; frontier_ < items_.size() && early_bytes_ - before < batch_bytes; ++frontier_) {
    const std::size_t item = order_->items[frontier_];
    TensorInfo result = items_.results[item];
    result.dtype = likely_dtype(item);
    const std::uint64_t bytes = result.bytes();
    if (early_bytes_ + bytes > window) break;
    if (held_bytes_.fetch_add(bytes) + bytes > budget_) {
      held_bytes_ -= bytes;
      break;
    }
    early_bytes_ += bytes;
    batch.add(items_.subtensors[item], std::move(result));
  }
  return batch;
}

DType TensorPrefetcher::likely_dtype(std::size_t item) const {
  const DType own = items_.results[item].dtype;
  const auto counts = dtype_counts_.find(own);
  if (counts == dtype_counts_.end()) return own;
  return std::ranges::max_element(counts->second, {}, [](auto& each) { return each.second; })
      ->first;
}

void TensorPrefetcher::add_item(Selection& selection, std::size_t item, DType dtype) const {
  selection.add(items_.subtensors[item], items_.results[item]);
  selection.results.back().dtype = dtype;
}

void TensorPrefetcher::release(std::uint64_t bytes) {
  early_bytes_ -= bytes;
  held_bytes_ -= bytes;
}

void TensorPrefetcher::end_run() {
  early_.clear();
  release(early_bytes_);
  order_ = nullptr;
  run_length_ = 0;
  run_bytes_ = 0;
}

Tensor read_tensor(const ModelReader& model, Selection selection,
                   const ReadDestination& destination) {
  return finish_read(model, *start_read(model, std::move(selection), destination), 0);
}

}  // namespace headrace::model
