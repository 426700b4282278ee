#include "decode_queue.hpp"

#include <utility>

#include "crc32c.hpp"
#include "fail.hpp"
#include "refusal.hpp"
#include "text.hpp"

namespace headrace {

namespace {

// One chunk's part in a flight.
class Member {
 public:
  explicit Member(DecodeOrder order) : order_(std::move(order)) {}
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  // A batch must not outlive a member's targets.
  ~Member() {
    if (has_boarded_) {
      flight_->land();
    } else if (flight_) {
      flight_->cancel();
    }
  }

  const DecodeOrder& order() const { return order_; }
  DecodeFlight& flight() const { return *flight_; }

  bool book(std::shared_ptr<DecodeFlight> flight) {
    if (flight) room_ = flight->book(order_);
    if (!room_.empty()) flight_ = std::move(flight);
    return flight_ != nullptr;
  }

  // The device works out the checksums on the way, so that the CPU touches no byte.
  std::unique_ptr<Fence> copy(Device& device, const Landing& read) {
    const auto& [frames, first, last] = order_.run;
    const Extent all = order_.run.stored();
    for (std::size_t frame = first; frame <= last; ++frame) {
      const Extent place = frames->stored(frame, frame);
      sums_.push_back({0, static_cast<std::uint32_t>(place.size), place.offset - all.offset});
    }
    const Piece piece{.origin = all.offset, .target = room_.data(), .count = all.size};
    return device.deliver(read, {{&piece, 1}, sums_}, Hurry::no);
  }

  void board() {
    std::size_t frame = order_.run.first;
    for (const Segment& sum : sums_)
      order_.run.frames->check(frame++, crc_finish(sum.remainder, sum.size));
    flight_->board(order_, room_);
    has_boarded_ = true;
  }

 private:
  const DecodeOrder order_;
  std::shared_ptr<DecodeFlight> flight_;
  std::span<std::byte> room_;
  std::vector<Segment> sums_;
  bool has_boarded_ = false;
};

struct Copied final : Fence {
  void wait() override {
    if (copy) {
      copy->wait();
      copy_phases = copy->phases();
    }
    // Last, since this thread must not wait for a batch, as it would to undo it.
    member->board();
  }
  std::vector<Span> phases() override { return std::move(copy_phases); }

  std::vector<Span> copy_phases;
  std::shared_ptr<Member> member;
  std::unique_ptr<Fence> copy;
};

struct Decoded final : Fence {
  void wait() override {
    if (const auto error = member->flight().land()) std::rethrow_exception(error);
  }
  std::vector<Span> phases() override { return member->flight().take_phases(); }

  std::shared_ptr<Member> member;
};

}  // namespace

DecodeQueue::DecodeQueue(Device& device, const Sizing& sizing)
    : device_(device), lane_size_(sizing.decode_lane_size), most_lanes_(sizing.decode_lanes) {
  idle_.reserve(most_lanes_);
}

DecodeQueue::Fences DecodeQueue::start(const FrameRun& run, const Landing& read,
                                       std::vector<Piece> pieces) {
  const DecodeLane& judge = *first_lane().hardware;
  const Codec codec = run.frames->codec();
  const auto member = std::make_shared<Member>(DecodeOrder(run, std::move(pieces)));
  if (judge.size_for(codec, member->order().demand) > lane_size_) {
    throw Refusal({"decode_budget_low",
                   fmt::format("Some frames need more than {} on the GPU, so the CPU decodes them.",
                               format_bytes(lane_size_)),
                   "Raise the option decode_gpu_budget, or lower chunk_size."});
  }

  {
    const std::lock_guard lock(booking_);
    if (!member->book(open_.lock())) member->book(open_flight(codec));
  }
  auto copied = std::make_unique<Copied>();
  auto decoded = std::make_unique<Decoded>();
  copied->member = decoded->member = member;
  copied->copy = member->copy(device_, read);
  return {std::move(copied), std::move(decoded)};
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
  const Region scratch = device_.allocate(lane_size_);
  hardware->prepare({scratch.data, scratch.size});
  lanes_.push_back({scratch, std::move(hardware)});
  idle_.push_back(&lanes_.back());
}

std::shared_ptr<DecodeFlight> DecodeQueue::open_flight(Codec codec) {
  std::unique_lock lock(mutex_);
  try {
    if (idle_.empty() && lanes_.size() < most_lanes_) add_lane();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    // The lanes that there are will do, until the device has room again.
  }
  has_room_.wait(lock, [&] { return !idle_.empty(); });
  Lane* const lane = idle_.back();
  const auto give_back = [this, lane] {
    const std::lock_guard giving(mutex_);
    idle_.push_back(lane);
    has_room_.notify_one();
  };
  auto flight = std::make_shared<DecodeFlight>(
      codec, *lane->hardware, std::span(lane->scratch.data, lane->scratch.size), give_back);
  idle_.pop_back();
  open_ = flight;
  return flight;
}

}  // namespace headrace
