#include "engine/decode_queue.hpp"

#include <utility>

#include "util/crc32c.hpp"
#include "util/error.hpp"
#include "util/reason.hpp"
#include "util/text.hpp"

namespace headrace::engine {
namespace {

// One chunk's place in a PendingBatch.
class BatchMember {
 public:
  explicit BatchMember(device::DecodeRequest request) : request_(std::move(request)) {}
  BatchMember(const BatchMember&) = delete;
  BatchMember& operator=(const BatchMember&) = delete;
  // The batch writes to this chunk's targets, so it must end before the chunk does.
  ~BatchMember() {
    if (is_added_) {
      batch_->wait();
    } else if (batch_) {
      batch_->cancel_reservation();
    }
  }

  const device::DecodeRequest& request() const { return request_; }
  PendingBatch& batch() const { return *batch_; }

  bool reserve(std::shared_ptr<PendingBatch> batch) {
    if (batch) room_ = batch->reserve(request_);
    if (!room_.empty()) batch_ = std::move(batch);
    return batch_ != nullptr;
  }

  // Copies the frames to the scratch. The device computes their checksums on the way, so that the
  // CPU touches no byte.
  std::unique_ptr<device::Fence> copy(device::Device& device, const device::BufferView& read) {
    const auto& [frames, first, last] = request_.run;
    const Extent all = request_.run.stored();
    for (std::size_t frame = first; frame <= last; ++frame) {
      const Extent place = frames->stored(frame, frame);
      sums_.push_back({0, static_cast<std::uint32_t>(place.size), place.offset - all.offset});
    }
    const device::Piece piece{.origin = all.offset, .target = room_.data(), .count = all.size};
    return device.deliver(read, {{&piece, 1}, sums_}, device::CopyMode::async);
  }

  void add_chunk() {
    std::size_t frame = request_.run.first;
    for (const device::Segment& sum : sums_)
      request_.run.frames->check(frame++, crc_finish(sum.remainder, sum.size));
    batch_->add_chunk(request_, room_);
    is_added_ = true;
  }

 private:
  const device::DecodeRequest request_;
  std::shared_ptr<PendingBatch> batch_;
  std::span<std::byte> room_;
  std::vector<device::Segment> sums_;
  bool is_added_ = false;
};

struct CopyFence final : device::Fence {
  void wait() override {
    if (copy) {
      copy->wait();
      copy_phases = copy->phases();
    }
    // This comes last. Undoing it means waiting for the batch, which this thread must not do.
    member->add_chunk();
  }
  std::vector<Span> phases() override { return std::move(copy_phases); }

  std::vector<Span> copy_phases;
  std::shared_ptr<BatchMember> member;
  std::unique_ptr<device::Fence> copy;
};

struct DecodeFence final : device::Fence {
  void wait() override {
    if (const auto error = member->batch().wait()) std::rethrow_exception(error);
  }
  std::vector<Span> phases() override { return member->batch().take_phases(); }

  std::shared_ptr<BatchMember> member;
};

}  // namespace

DecodeQueue::DecodeQueue(device::Device& device, const Sizing& sizing)
    : device_(device), lane_size_(sizing.decode_lane_size), max_lanes_(sizing.decode_lanes) {
  idle_.reserve(max_lanes_);
}

DecodeQueue::Fences DecodeQueue::start(const codec::FrameRun& run, const device::BufferView& read,
                                       std::vector<device::Piece> pieces) {
  const device::DecodeLane& any_lane = *first_lane().decoder;
  const Codec codec = run.frames->codec();
  const auto member = std::make_shared<BatchMember>(device::DecodeRequest(run, std::move(pieces)));
  if (any_lane.size_for(codec, member->request().demand) > lane_size_) {
    throw RouteUnavailable(
        {"decode_budget_low",
         fmt::format("Some frames need more than {} on the GPU, so the CPU decodes them.",
                     format_bytes(lane_size_)),
         "Raise the option decode_gpu_budget, or lower chunk_size."});
  }

  {
    const std::lock_guard lock(reserve_mutex_);
    if (!member->reserve(open_.lock())) member->reserve(open_batch(codec));
  }
  auto copied = std::make_unique<CopyFence>();
  auto decoded = std::make_unique<DecodeFence>();
  copied->member = decoded->member = member;
  copied->copy = member->copy(device_, read);
  return {std::move(copied), std::move(decoded)};
}

const DecodeQueue::Lane& DecodeQueue::first_lane() {
  const std::lock_guard lock(mutex_);
  try {
    if (lanes_.empty()) add_lane();
  } catch (const std::bad_alloc&) {
    throw RouteUnavailable(
        {"no_gpu_scratch",
         fmt::format("The GPU has no room for {} to decode in, so the CPU decodes.",
                     format_bytes(lane_size_)),
         "Free some GPU memory, or lower the option decode_gpu_budget."});
  }
  return lanes_.front();
}

void DecodeQueue::add_lane() {
  auto decoder = device_.open_decode_lane();
  const Region scratch = device_.allocate(lane_size_);
  decoder->prepare({scratch.data, scratch.size});
  lanes_.push_back({scratch, std::move(decoder)});
  idle_.push_back(&lanes_.back());
}

std::shared_ptr<PendingBatch> DecodeQueue::open_batch(Codec codec) {
  std::unique_lock lock(mutex_);
  try {
    if (idle_.empty() && lanes_.size() < max_lanes_) add_lane();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    // The existing lanes suffice until the device has room again.
  }
  has_room_.wait(lock, [&] { return !idle_.empty(); });
  Lane* const lane = idle_.back();
  const auto give_back = [this, lane] {
    const std::lock_guard giving(mutex_);
    idle_.push_back(lane);
    has_room_.notify_one();
  };
  auto batch = std::make_shared<PendingBatch>(
      codec, *lane->decoder, std::span(lane->scratch.data, lane->scratch.size), give_back);
  idle_.pop_back();
  open_ = batch;
  return batch;
}

}  // namespace headrace::engine
