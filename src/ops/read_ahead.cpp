#include "read_ahead.hpp"

#include <algorithm>
#include <numeric>

namespace headrace {
namespace {

// Two in a row may be just a weight and its bias.
constexpr std::size_t least_run = 3;

}  // namespace

ReadAhead::ReadAhead(const Model& model, std::vector<std::uint64_t> sizes, std::uint64_t budget,
                     std::atomic<std::uint64_t>& held, Start start)
    : sizes_(std::move(sizes)), budget_(budget), held_(held), start_(std::move(start)) {
  for (Order& order : orders_) {
    order.tensors.resize(sizes_.size());
    std::iota(order.tensors.begin(), order.tensors.end(), 0);
    if (&order == orders_.data()) {
      std::ranges::sort(order.tensors, {},
                        [&](std::size_t i) -> const auto& { return model.tensors()[i].name; });
    }
    order.positions.resize(sizes_.size());
    for (std::size_t i = 0; i < sizes_.size(); ++i) order.positions[order.tensors[i]] = i;
  }
}

ReadAhead::Claim ReadAhead::claim(std::size_t tensor, Stream stream) {
  const std::lock_guard lock(mutex_);
  Claim claim;
  // An allocator may tie memory to a stream, so what was started for another is of no use.
  if (const auto found = early_.find(tensor); found != early_.end() && stream == stream_) {
    claim = std::move(found->second);
    early_.erase(found);
    early_bytes_ -= sizes_[tensor];
    held_ -= sizes_[tensor];
  } else {
    follow(tensor, stream);
    claim.fill = start_({&tensor, 1}, stream);
  }
  last_ = tensor;
  ++run_length_;
  run_bytes_ += sizes_[tensor];
  if (order_ != nullptr && run_length_ >= least_run) top_up();
  return claim;
}

// For a tensor that was not started early: it carries the run on, or begins another.
void ReadAhead::follow(std::size_t tensor, Stream stream) {
  if (order_ == nullptr || order_->positions[tensor] != frontier_ || stream != stream_) {
    forget_run();
    const auto* order = std::ranges::find_if(orders_, [&](const Order& candidate) {
      return last_ && candidate.positions[tensor] == candidate.positions[*last_] + 1;
    });
    if (order != orders_.end() && stream == stream_) {
      order_ = order;
      run_length_ = 1;
    }
    stream_ = stream;
  }
  if (order_ != nullptr) frontier_ = order_->positions[tensor] + 1;
}

void ReadAhead::top_up() {
  const std::uint64_t window = std::min(budget_, run_bytes_);
  // Waiting for some room lets small tensors share their reads.
  if (early_bytes_ > window - window / 4) return;
  std::vector<std::size_t> tensors;
  for (; frontier_ < sizes_.size(); ++frontier_) {
    const std::size_t tensor = order_->tensors[frontier_];
    if (early_bytes_ + sizes_[tensor] > window || !reserve(sizes_[tensor])) break;
    tensors.push_back(tensor);
  }
  if (tensors.empty()) return;
  try {
    const auto fill = start_(tensors, stream_);
    for (std::size_t part = 0; part < tensors.size(); ++part)
      early_[tensors[part]] = {fill, part, true};
  } catch (const Error&) {
    forget_run();  // nobody has asked for these yet; whoever does will get the error
  } catch (...) {
    forget_run();
    throw;
  }
}

bool ReadAhead::reserve(std::uint64_t bytes) {
  if (held_.fetch_add(bytes) + bytes > budget_) {
    held_ -= bytes;
    return false;
  }
  early_bytes_ += bytes;
  return true;
}

void ReadAhead::forget_run() {
  early_.clear();
  held_ -= std::exchange(early_bytes_, 0);
  order_ = nullptr;
  run_length_ = 0;
  run_bytes_ = 0;
}

}  // namespace headrace
