#include "decode_queue.hpp"

#include <utility>

#include "fail.hpp"
#include "refusal.hpp"
#include "text.hpp"

namespace headrace {

// A batch on its lane. Until the queue has closed it, only the holder of the queue's lock uses it.
class DecodeQueue::Flight {
 public:
  Flight(DecodeQueue& queue, Lane& lane, Codec codec)
      : batch(codec, {lane.scratch.data, lane.scratch.size}), queue_(queue), lane_(lane) {}

  void launch() {
    const std::lock_guard lock(mutex_);
    if (std::exchange(is_launched_, true)) return;
    keep_error([&] { fence_ = lane_.hardware->launch(batch); });
  }

  // Waits for its end, and frees its lane.
  std::exception_ptr land() {
    queue_.close(*this);
    launch();
    const std::lock_guard lock(mutex_);
    if (std::exchange(has_landed_, true)) return error_;
    if (const auto fence = std::exchange(fence_, nullptr)) {
      keep_error([&] {
        fence->wait();
        phases_ = fence->phases();
      });
    }
    queue_.give_back(lane_);
    return error_;
  }

  // The first member to ask gets them.
  std::vector<Span> take_phases() {
    const std::lock_guard lock(mutex_);
    return std::exchange(phases_, {});
  }

  DecodeBatch batch;

 private:
  void keep_error(const auto& step) {
    try {
      step();
    } catch (...) {
      error_ = std::current_exception();
    }
  }

  DecodeQueue& queue_;
  Lane& lane_;
  std::mutex mutex_;  // is taken before the queue's
  bool is_launched_ = false;
  bool has_landed_ = false;
  std::unique_ptr<Fence> fence_;
  std::exception_ptr error_;
  std::vector<Span> phases_;
};

class DecodeQueue::Ticket final : public Fence {
 public:
  Ticket() = default;
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  // A batch must not outlive a member's slot and targets.
  ~Ticket() override {
    if (flight) flight->land();
  }

  void wait() override {
    if (const auto error = flight->land()) std::rethrow_exception(error);
  }
  std::vector<Span> phases() override { return flight->take_phases(); }

  std::shared_ptr<Flight> flight;
};

DecodeQueue::DecodeQueue(Device& device, const Sizing& sizing)
    : device_(device), lane_size_(sizing.decode_lane_size), most_lanes_(sizing.decode_lanes) {
  idle_.reserve(most_lanes_);
}

std::unique_ptr<Fence> DecodeQueue::start(const FrameRun& run, const Landing& read,
                                          std::span<const Piece> pieces) {
  const DecodeLane& judge = *first_lane().hardware;
  const Codec codec = run.frames->codec();
  const auto size_for = [&](const DecodeDemand& demand) {
    return demand.memory + judge.work_size(codec, demand);
  };
  const DecodeOrder order(run, read, pieces);
  if (size_for(order.demand) > lane_size_) {
    throw Refusal({"decode_budget_low",
                   fmt::format("Some frames need more than {} on the GPU, so the CPU decodes them.",
                               format_bytes(lane_size_)),
                   "Raise the option decode_gpu_budget, or lower chunk_size."});
  }

  auto ticket = std::make_unique<Ticket>();
  std::unique_lock lock(mutex_);
  while (!open_ || open_->batch.codec != codec ||
         size_for(open_->batch.demand + order.demand) > lane_size_) {
    if (const auto full = std::exchange(open_, nullptr)) {
      lock.unlock();
      full->launch();
      lock.lock();
    } else if (Lane* lane = take_lane()) {
      open_ = std::make_shared<Flight>(*this, *lane, codec);
      break;
    } else {
      has_room_.wait(lock);
    }
  }
  ticket->flight = open_;
  open_->batch.add(order);
  return ticket;
}

const DecodeQueue::Lane& DecodeQueue::first_lane() {
  const std::lock_guard lock(mutex_);
  try {
    if (lanes_.empty()) add_lane();
  } catch (const std::bad_alloc&) {
    throw Refusal({"no_gpu_scratch",
                   fmt::format("The GPU has no room for {} to decode in, so the CPU decodes.",
                               format_bytes(lane_size_)),
                   "Free some GPU memory, or lower the option decode_gpu_budget."});
  }
  return lanes_.front();
}

void DecodeQueue::add_lane() {
  auto hardware = device_.open_decode_lane();
  lanes_.push_back({device_.allocate(lane_size_), std::move(hardware)});
  idle_.push_back(&lanes_.back());
}

DecodeQueue::Lane* DecodeQueue::take_lane() {
  try {
    if (idle_.empty() && lanes_.size() < most_lanes_) add_lane();
  } catch (const std::bad_alloc&) {
    return nullptr;  // The lanes that there are will do, until the device has room again.
  }
  if (idle_.empty()) return nullptr;
  Lane* lane = idle_.back();
  idle_.pop_back();
  return lane;
}

void DecodeQueue::close(const Flight& flight) {
  const std::lock_guard lock(mutex_);
  if (open_.get() == &flight) open_ = nullptr;
}

void DecodeQueue::give_back(Lane& lane) {
  const std::lock_guard lock(mutex_);
  idle_.push_back(&lane);
  has_room_.notify_all();
}

}  // namespace headrace
