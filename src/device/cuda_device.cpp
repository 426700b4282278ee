#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "cuda_batches.hpp"
#include "cuda_context.hpp"
#include "cuda_decode_lane.hpp"
#include "cuda_fence.hpp"
#include "cuda_gather.hpp"
#include "cuda_moves.hpp"
#include "cuda_pin.hpp"
#include "direction.hpp"
#include "fail.hpp"
#include "gpu.hpp"
#include "text.hpp"

namespace headrace {
namespace {

std::span<Segment> segments_in(const Cargo& cargo, const Group& group) {
  const auto first_of = [&](const Piece* piece) {
    const auto index = static_cast<std::uint32_t>(piece - cargo.pieces.data());
    return std::ranges::lower_bound(cargo.segments, index, {}, &Segment::piece);
  };
  return {first_of(group.pieces.data()), first_of(group.pieces.data() + group.pieces.size())};
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, std::uint64_t scratch_size)
      : ordinal_(ordinal),
        scratch_size_(scratch_size),
        traits_{DeviceId::cuda(ordinal), numa_node_of(pci_address_of_gpu(ordinal)),
                CudaBatches::batching_on(ordinal)} {
    const OnGpu on_gpu(ordinal_);
    for (Lane& lane : lanes_) lane.stream = make_stream();
  }

  const DeviceTraits& traits() const override { return traits_; }
  Region allocate(std::uint64_t bytes) override { return allocate_on_gpu(ordinal_, bytes); }

  std::uint64_t free_bytes() override {
    const OnGpu on_gpu(ordinal_);
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "measure free memory");
    return free;
  }

  std::unique_ptr<Pin> pin(const Landing& memory) override { return pin_for_gpu(ordinal_, memory); }

  bool is_pinned(const void* address) override {
    const OnGpu on_gpu(ordinal_);
    cudaPointerAttributes facts{};
    check_cuda(cudaPointerGetAttributes(&facts, address), "examine host memory");
    return facts.type != cudaMemoryTypeUnregistered;
  }

  // Flags are reused, because freeing pinned memory waits for all work on the GPU.
  std::shared_ptr<OverflowFlag> make_overflow_flag() override {
    const OnGpu on_gpu(ordinal_);
    const auto words = std::make_shared<PinnedWords>(spare_flags_.take());
    return {new (words->get()) OverflowFlag(),
            [this, words](OverflowFlag*) { spare_flags_.give_back(std::move(*words)); }};
  }

  bool is_idle(void* stream) override {
    const OnGpu on_gpu(ordinal_);
    return stream_is_idle(stream);
  }

  void after(void* stream, std::function<void()> ready) override {
    const OnGpu on_gpu(ordinal_);
    after_stream(stream, std::move(ready));
  }

  void as_current(const std::function<void()>& call) override { with_device(traits_.id, call); }

  void time_phases() override { fences_.time_phases(); }

  std::unique_ptr<Fence> deliver(const Landing& source, const Cargo& cargo, Hurry hurry) override {
    return move(Direction::read, source, cargo, hurry);
  }

  std::unique_ptr<Fence> collect(const Landing& target, const Cargo& cargo, Hurry hurry) override {
    return move(Direction::write, target, cargo, hurry);
  }

  std::unique_ptr<Fence> sum(const Cargo& cargo) override {
    return fences_.timed(next_lane().stream.get(),
                         [&](CudaFence& fence) { fence.sum(summands_in_targets(cargo)); });
  }

  std::unique_ptr<Fence> capture(std::span<const Capture> captures, void* its_stream) override {
    auto* stream = static_cast<cudaStream_t>(its_stream);
    return fences_.fenced(stream, [&](CudaFence&) {
      for (const auto& [landing, pieces] : captures) {
        for (const Group& group : group_pieces(pieces, landing.bytes.size())) {
          group.by_kernel ? queue_kernels(Direction::write, landing, group.pieces, stream)
                          : queue_copies(Direction::write, landing, group.pieces, stream);
        }
      }
    });
  }

  std::unique_ptr<Fence> gather(std::span<const Gather> gathers, void* its_stream) override {
    auto* stream = static_cast<cudaStream_t>(its_stream);
    return fences_.fenced(stream, [&](CudaFence&) {
      for (const Gather& each : gathers) check_cuda(launch_gather(each, stream), "launch a kernel");
    });
  }

  std::unique_ptr<DecodeLane> open_decode_lane() override {
    return open_nvcomp_lane(ordinal_, fences_);
  }

 private:
  struct Lane {
    CudaStream stream;
    std::mutex mutex;  // keeps a copy into scratch next to the kernels that read it
    Region scratch;
  };

  // Copies are fastest on one stream for each way.
  cudaStream_t copy_stream(Direction direction) const {
    return lanes_.at(direction == Direction::read ? 0 : 1).stream.get();
  }

  // Kernels alternate between the lanes, so that each overlaps the next copy.
  Lane& next_lane() { return lanes_.at(turn_++ % lanes_.size()); }

  std::unique_ptr<Fence> move(Direction direction, const Landing& landing, const Cargo& cargo,
                              Hurry hurry) {
    const auto pieces = cargo.pieces;
    const bool sums = !cargo.segments.empty();
    const bool is_one_copy = !sums && pieces.size() == 1 && pieces[0].is_copy();
    const auto groups = is_one_copy ? std::vector<Group>() : group_pieces(pieces, scratch_size_);
    if (std::ranges::none_of(groups, &Group::by_kernel)) {
      if (hurry == Hurry::least) return batches_.deliver(landing, cargo);
      if (!sums) return copy_each(direction, landing, pieces, hurry);
    }
    Lane& lane = next_lane();
    return fences_.timed(lane.stream.get(), [&](CudaFence& fence) {
      for (const Group& group : groups) {
        const Cargo own{pieces, segments_in(cargo, group)};
        if (group.by_kernel) {
          move_by_kernel(direction, lane, fence, landing, group, own);
        } else {
          queue_copies(direction, landing, group.pieces, lane.stream.get());
          fence.end_phase("copy");
          fence.sum(summands_in_targets(own));
        }
      }
    });
  }

  std::unique_ptr<Fence> copy_each(Direction direction, const Landing& landing,
                                   std::span<const Piece> pieces, Hurry hurry) {
    if (hurry == Hurry::no) {
      cudaStream_t stream = copy_stream(direction);
      return fences_.timed(stream, [&](CudaFence& fence) {
        queue_copies(direction, landing, pieces, stream);
        fence.end_phase("copy");
      });
    }
    // On a stream of its own, it waits for no other's copies.
    const OnGpu on_gpu(ordinal_);
    CudaStream stream = spare_streams_.take();
    queue_or_drain(stream.get(), [&] { queue_copies(direction, landing, pieces, stream.get()); });
    check_cuda(cudaStreamSynchronize(stream.get()), "finish a copy");
    spare_streams_.give_back(std::move(stream));
    return nullptr;
  }

  void move_by_kernel(Direction direction, Lane& lane, CudaFence& fence, const Landing& landing,
                      const Group& group, const Cargo& cargo) const {
    cudaStream_t stream = lane.stream.get();
    const std::uint64_t begin = group.pieces.front().begin();
    const auto bytes = landing.between(begin, group.pieces.back().end());
    const std::lock_guard lock(lane.mutex);
    const auto copy = [&](std::span<const std::byte> from, std::byte* to) {
      queue_copy(from, to, stream);
      fence.end_phase("copy");
    };
    Landing near{bytes, begin, false, true};
    if (!landing.on_device) {
      if (lane.scratch.data == nullptr) lane.scratch = allocate_scratch();
      near.bytes = {lane.scratch.subrange(0, bytes.size()).data, bytes.size()};
      if (direction == Direction::read) copy(bytes, near.bytes.data());
    }
    queue_kernels(direction, near, group.pieces, stream);
    fence.end_phase(direction == Direction::read ? "scatter kernel" : "gather kernel");
    fence.sum(summands_in(near, cargo));
    if (!landing.on_device && direction == Direction::write) copy(near.bytes, bytes.data());
  }

  Region allocate_scratch() const {
    try {
      return allocate_on_gpu(ordinal_, scratch_size_);
    } catch (const std::bad_alloc&) {
      fail(ErrorKind::out_of_memory,
           "cuda:{} has no room for {} of scratch; lower the option scratch_budget", ordinal_,
           format_bytes(scratch_size_));
    }
  }

  const int ordinal_;
  const std::uint64_t scratch_size_;
  const DeviceTraits traits_;
  CudaFences fences_{ordinal_};
  Spares<CudaStream> spare_streams_{make_stream};
  Spares<PinnedWords> spare_flags_{
      [] { return make_pinned_words(sizeof(OverflowFlag) / sizeof(std::uint32_t)); }};
  std::array<Lane, 2> lanes_;
  std::atomic<std::size_t> turn_ = 0;
  CudaBatches batches_{fences_, [this](bool has_kernels) {
                         return has_kernels ? next_lane().stream.get()
                                            : copy_stream(Direction::read);
                       }};
};

}  // namespace

std::unique_ptr<Device> open_gpu(int ordinal, std::uint64_t slot_size) {
  require_gpu(ordinal);
  return std::make_unique<CudaDevice>(ordinal, slot_size);
}

}  // namespace headrace
