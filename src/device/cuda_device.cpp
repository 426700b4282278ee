#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "arithmetic.hpp"
#include "cuda_context.hpp"
#include "cuda_fence.hpp"
#include "cuda_kernels.hpp"
#include "direction.hpp"
#include "fail.hpp"
#include "gpu.hpp"
#include "refusal.hpp"
#include "text.hpp"

namespace headrace {
namespace {

// A copy has a fixed cost of some microseconds, so many small ones go as one, and a kernel
// scatters them.
constexpr std::uint64_t least_bytes_for_own_copy = 512 * KiB;
constexpr std::size_t most_small_copies = 3;

bool is_plain(const Piece& piece) { return piece.transform.is_plain(); }
bool is_large_copy(const Piece& piece) {
  return is_plain(piece) && piece.bytes() >= least_bytes_for_own_copy;
}

// Pieces that travel together: through scratch and a kernel, or else each by its own copy.
struct Group {
  std::span<const Piece> pieces;
  bool by_kernel;
};

std::vector<Group> group_pieces(std::span<const Piece> pieces, std::uint64_t scratch_size) {
  std::vector<Group> groups;
  while (!pieces.empty()) {
    std::size_t count = 1;
    while (!is_large_copy(pieces[0]) && count < pieces.size() && !is_large_copy(pieces[count]) &&
           pieces[count].end() - pieces[0].begin() <= scratch_size) {
      ++count;
    }
    const auto group = pieces.first(count);
    groups.push_back({group, count > most_small_copies || !std::ranges::all_of(group, is_plain)});
    pieces = pieces.subspan(count);
  }
  return groups;
}

DeviceTraits describe_gpu(int ordinal) {
  DeviceTraits traits{DeviceId::cuda(ordinal), std::nullopt};
  std::array<char, 32> address{};
  if (cudaDeviceGetPCIBusId(address.data(), address.size(), ordinal) == cudaSuccess) {
    traits.numa = numa_node_of(address.data());
  }
  return traits;
}

class CudaPin final : public Pin {
 public:
  CudaPin(int ordinal, const Landing& memory) : ordinal_(ordinal), start_(memory.bytes.data()) {
    const OnGpu on_gpu(ordinal_);
    const cudaError_t status =
        cudaHostRegister(start_, memory.bytes.size(),
                         memory.is_mapping ? cudaHostRegisterReadOnly : cudaHostRegisterDefault);
    if (status == cudaSuccess) return;
    cudaGetLastError();
    const char* cause = cudaGetErrorString(status);
    if (memory.is_mapping) {
      throw Refusal({"mapping_refused",
                     fmt::format("CUDA cannot pin a file's pages in place ({}).", cause), ""});
    }
    throw Refusal({"pinning_refused",
                   fmt::format("CUDA cannot pin host memory ({}), so copies are slower.", cause),
                   "Raise the memlock limit with 'ulimit -l', or lower the option pinned_budget."});
  }
  CudaPin(const CudaPin&) = delete;
  CudaPin& operator=(const CudaPin&) = delete;
  ~CudaPin() override {
    const OnGpu on_gpu(ordinal_);
    cudaHostUnregister(start_);
  }

 private:
  int ordinal_;
  void* start_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, std::uint64_t scratch_size)
      : ordinal_(ordinal), scratch_size_(scratch_size), traits_(describe_gpu(ordinal)) {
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

  std::unique_ptr<Pin> pin(const Landing& memory) override {
    return std::make_unique<CudaPin>(ordinal_, memory);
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

  std::unique_ptr<Fence> deliver(const Landing& source, std::span<const Piece> pieces,
                                 Hurry hurry) override {
    const bool is_one_copy = pieces.size() == 1 && is_plain(pieces[0]);
    const auto groups = is_one_copy ? std::vector<Group>() : group_pieces(pieces, scratch_size_);
    if (std::ranges::none_of(groups, &Group::by_kernel)) {
      return copy_each(Direction::read, source, pieces, hurry);
    }
    // Kernels alternate between the lanes, so that each overlaps the next copy.
    Lane& lane = lanes_.at(turn_++ % lanes_.size());
    return fenced(lane.stream.get(), [&] {
      for (const Group& group : groups) send(lane, source, group);
    });
  }

  std::unique_ptr<Fence> collect(const Landing& target, std::span<const Piece> pieces,
                                 Hurry hurry) override {
    return copy_each(Direction::write, target, pieces, hurry);
  }

 private:
  struct Lane {
    CudaStream stream;
    std::mutex mutex;  // keeps a copy into scratch next to the kernels that read it
    Region scratch;
  };

  template <class Queue>
  static void queue_or_drain(cudaStream_t stream, Queue queue) {
    try {
      queue();
    } catch (...) {
      cudaStreamSynchronize(stream);
      throw;
    }
  }

  template <class Queue>
  std::unique_ptr<Fence> fenced(cudaStream_t stream, Queue queue) {
    const OnGpu on_gpu(ordinal_);
    auto fence = std::make_unique<CudaFence>(ordinal_, events_);
    queue_or_drain(stream, [&] {
      queue();
      fence->record(stream);
    });
    return fence;
  }

  std::unique_ptr<Fence> copy_each(Direction direction, const Landing& landing,
                                   std::span<const Piece> pieces, Hurry hurry) {
    if (hurry == Hurry::no) {
      // Copies are fastest on one stream for each way.
      cudaStream_t stream = lanes_.at(direction == Direction::read ? 0 : 1).stream.get();
      return fenced(stream, [&] { queue_copies(direction, landing, pieces, stream); });
    }
    // On a stream of its own, it waits for no other's copies.
    const OnGpu on_gpu(ordinal_);
    CudaStream stream = spare_streams_.take();
    queue_or_drain(stream.get(), [&] { queue_copies(direction, landing, pieces, stream.get()); });
    check_cuda(cudaStreamSynchronize(stream.get()), "finish a copy");
    spare_streams_.give_back(std::move(stream));
    return nullptr;
  }

  static void queue_copies(Direction direction, const Landing& landing,
                           std::span<const Piece> pieces, cudaStream_t stream) {
    for (const Piece& piece : pieces) {
      const auto bytes = landing.between(piece.begin(), piece.end());
      direction == Direction::read
          ? copy(bytes, piece.first_target(), stream)
          : copy({piece.first_target(), bytes.size()}, bytes.data(), stream);
    }
  }

  static void copy(std::span<const std::byte> from, std::byte* to, cudaStream_t stream) {
    check_cuda(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, stream),
               "copy to or from the GPU");
  }

  void send(Lane& lane, const Landing& source, const Group& group) const {
    cudaStream_t stream = lane.stream.get();
    if (!group.by_kernel) return queue_copies(Direction::read, source, group.pieces, stream);
    const std::uint64_t begin = group.pieces.front().begin();
    const auto bytes = source.between(begin, group.pieces.back().end());
    const std::lock_guard lock(lane.mutex);
    if (!source.on_device) {
      if (lane.scratch.data == nullptr) lane.scratch = allocate_scratch();
      copy(bytes, lane.scratch.subrange(0, bytes.size()).data, stream);
    }
    const std::byte* on_device = source.on_device ? bytes.data() : lane.scratch.data;
    check_cuda(launch_transforms(on_device, begin, group.pieces, stream), "launch a kernel");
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
  EventPool events_{make_event};
  Spares<CudaStream> spare_streams_{make_stream};
  std::array<Lane, 2> lanes_;
  std::atomic<std::size_t> turn_ = 0;
};

}  // namespace

std::unique_ptr<Device> open_gpu(int ordinal, std::uint64_t slot_size) {
  require_gpu(ordinal);
  return std::make_unique<CudaDevice>(ordinal, slot_size);
}

}  // namespace headrace
