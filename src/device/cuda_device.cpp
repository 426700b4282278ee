#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "arithmetic.hpp"
#include "cuda_context.hpp"
#include "cuda_kernels.hpp"
#include "fail.hpp"
#include "gpu.hpp"
#include "store.hpp"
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
  DeviceTraits traits{DeviceId::cuda(ordinal), std::nullopt, {}};
  std::array<char, 32> address{};
  if (cudaDeviceGetPCIBusId(address.data(), address.size(), ordinal) == cudaSuccess) {
    traits.numa = numa_node_of(address.data());
  }
  if (access("/proc/driver/nvidia-fs", F_OK) != 0) {
    traits.not_direct.push_back(
        {"no_gds_driver", "The GPUDirect Storage driver, nvidia-fs, is not loaded.", ""});
  }
  traits.not_direct.push_back(
      {"no_cufile_route",
       "This version of Headrace does not use cuFile, so bytes pass through host memory.", ""});
  return traits;
}

class CudaPin final : public Pin {
 public:
  CudaPin(int ordinal, const Landing& memory)
      : ordinal_(ordinal), start_(const_cast<std::byte*>(memory.bytes.data())) {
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

// Events are reused, since making one takes the driver's lock.
class EventPool {
 public:
  CudaEvent take() {
    std::unique_lock lock(mutex_);
    if (spare_.empty()) {
      lock.unlock();
      return make_event();
    }
    CudaEvent event = std::move(spare_.back());
    spare_.pop_back();
    return event;
  }
  void give_back(CudaEvent event) {
    const std::lock_guard lock(mutex_);
    spare_.push_back(std::move(event));
  }

 private:
  std::mutex mutex_;
  std::vector<CudaEvent> spare_;
};

class CudaFence final : public Fence {
 public:
  CudaFence(int ordinal, EventPool& pool) : ordinal_(ordinal), pool_(pool), event_(pool.take()) {}
  CudaFence(const CudaFence&) = delete;
  CudaFence& operator=(const CudaFence&) = delete;
  ~CudaFence() override { pool_.give_back(std::move(event_)); }

  void record(cudaStream_t stream) {
    check_cuda(cudaEventRecord(event_.get(), stream), "record an event on the stream");
  }
  void hold_back(cudaStream_t stream) {
    check_cuda(cudaStreamWaitEvent(stream, event_.get()), "order two streams");
  }
  void wait() override {
    const OnGpu on_gpu(ordinal_);
    check_cuda(cudaEventSynchronize(event_.get()), "finish a copy to the GPU");
  }

 private:
  int ordinal_;
  EventPool& pool_;
  CudaEvent event_;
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

  void order_after(void* stream) override {
    const OnGpu on_gpu(ordinal_);
    CudaFence queued(ordinal_, events_);
    queued.record(static_cast<cudaStream_t>(stream));
    for (const Lane& lane : lanes_) queued.hold_back(lane.stream.get());
  }

  std::unique_ptr<Fence> deliver(const Landing& source, std::span<const Piece> pieces) override {
    const OnGpu on_gpu(ordinal_);
    const auto groups = group_pieces(pieces, scratch_size_);
    // Copies are fastest on one stream. Kernels alternate, so that each overlaps the next copy.
    const bool has_kernel = std::ranges::any_of(groups, &Group::by_kernel);
    Lane& lane = lanes_.at(has_kernel ? turn_++ % lanes_.size() : 0);
    auto fence = std::make_unique<CudaFence>(ordinal_, events_);
    try {
      for (const Group& group : groups) send(lane, source, group);
      fence->record(lane.stream.get());
    } catch (...) {
      cudaStreamSynchronize(lane.stream.get());
      throw;
    }
    return fence;
  }

 private:
  struct Lane {
    CudaStream stream;
    std::mutex mutex;  // keeps a copy into scratch next to the kernels that read it
    Region scratch;
  };

  static void copy(Lane& lane, std::span<const std::byte> from, std::byte* to) {
    check_cuda(
        cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice, lane.stream.get()),
        "copy to the GPU");
  }

  void send(Lane& lane, const Landing& source, const Group& group) const {
    if (!group.by_kernel) {
      for (const Piece& piece : group.pieces)
        copy(lane, source.between(piece.begin(), piece.end()), piece.first_target());
      return;
    }
    const std::uint64_t begin = group.pieces.front().begin();
    const auto bytes = source.between(begin, group.pieces.back().end());
    const std::lock_guard lock(lane.mutex);
    if (lane.scratch.data == nullptr) lane.scratch = allocate_scratch();
    copy(lane, bytes, lane.scratch.subrange(0, bytes.size()).data);
    check_cuda(launch_transforms(lane.scratch.data, begin, group.pieces, lane.stream.get()),
               "launch a kernel");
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
  EventPool events_;
  std::array<Lane, 2> lanes_;
  std::atomic<std::size_t> turn_ = 0;
};

}  // namespace

std::unique_ptr<Device> open_gpu(int ordinal, std::uint64_t slot_size) {
  require_gpu(ordinal);
  return std::make_unique<CudaDevice>(ordinal, slot_size);
}

}  // namespace headrace
