#include "device/bounce_buffer.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <list>
#include <mutex>

#include "device/cuda/context.hpp"
#include "device/cuda/late_copy.hpp"
#include "device/gpu.hpp"
#include "util/error.hpp"
#include "util/threads.hpp"

namespace headrace::device::cuda {
namespace {

constexpr std::ptrdiff_t max_buffers_per_gpu = 16;

// Calls the driver's cuStreamWaitValue32, which has no equivalent in the CUDA runtime.
void wait_until_at_least(cudaStream_t stream, std::uint32_t* word, std::uint32_t value) {
  static const auto wait = reinterpret_cast<int (*)(cudaStream_t, void*, std::uint32_t, unsigned)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuStreamWaitValue32_v2"));
  if (wait == nullptr || wait(stream, word, value, 0) != 0)
    fail(ErrorKind::device, "CUDA could not make the stream wait for a read or write");
}

class CudaBounceBuffer final : public BounceBuffer {
 public:
  explicit CudaBounceBuffer(BlockingPool& threads) : threads_(threads) {
    void* memory = nullptr;
    check_cuda(cudaHostAlloc(&memory, sizeof(Pinned), cudaHostAllocMapped), "pin host memory");
    pinned_ = new (memory) Pinned;
  }

  static std::shared_ptr<BounceBuffer> lease(cudaStream_t stream);

  void enqueue(std::function<void()> call) override { after_stream(stream_, std::move(call)); }

  void enqueue_blocking(std::function<void()> call) override {
    const std::uint32_t number = calls_queued_ + 1;
    enqueue([this, number, call = std::move(call)] {
      const auto task = [this, number, call] {
        call();
        std::atomic_ref(pinned_->calls_ended).store(number);
      };
      try {
        threads_.submit(task);
      } catch (...) {
        task();
      }
    });
    calls_queued_ = number;
    wait_until_at_least(stream_, &pinned_->calls_ended, number);
  }

  void enqueue_copies(bool to_device, std::size_t size) override {
    check_cuda(launch_late_copies(&pinned_->list, to_device, size, stream_), "launch a kernel");
  }

  std::byte* memory() override { return pinned_->bytes.data(); }
  void clear_copies() override { pinned_->list.count = 0; }
  void add_copy(std::byte* device_memory, std::byte* host_memory, std::size_t size) override {
    pinned_->list.copies[pinned_->list.count++] = {device_memory, host_memory, size};
  }

 private:
  struct Pinned {  // NOLINT(*-member-init): a step writes the bytes and the list before their use
    std::array<std::byte, capacity + alignment> bytes;
    LateCopies list;
    std::uint32_t calls_ended = 0;
  };
  struct Pool {
    std::mutex mutex;
    std::list<CudaBounceBuffer> by_last_use;
    BlockingPool threads{"headrace-stream", 64};
  };

  BlockingPool& threads_;
  Pinned* pinned_ = nullptr;
  CudaEvent last_work_ = make_event();
  std::mutex mutex_;  // held during a lease; guards the next two members
  cudaStream_t stream_ = nullptr;
  std::uint32_t calls_queued_ = 0;
  // Guarded by the mutex of the Pool.
  int ordinal_ = 0;
  unsigned long long stream_id_ = 0;
  unsigned leases_ = 0;
};

std::shared_ptr<BounceBuffer> CudaBounceBuffer::lease(cudaStream_t stream) {
  static auto& pool = *new Pool;
  const int ordinal = current_gpu_ordinal();
  cudaStreamCaptureStatus capture{};
  check_cuda(cudaStreamIsCapturing(stream, &capture), "examine the stream");
  if (capture != cudaStreamCaptureStatusNone)
    fail(ErrorKind::argument, "a CUDA graph cannot capture a read or write");
  unsigned long long id = 0;
  check_cuda(cudaStreamGetId(stream, &id), "examine the stream");

  std::unique_lock lock(pool.mutex);
  auto& all = pool.by_last_use;
  const auto is_here = [&](const CudaBounceBuffer& each) { return each.ordinal_ == ordinal; };
  const auto find = [&](auto predicate) {
    return std::ranges::find_if(
        all, [&](const CudaBounceBuffer& each) { return is_here(each) && predicate(each); });
  };
  auto chosen = find([&](const CudaBounceBuffer& each) { return each.stream_id_ == id; });
  if (chosen == all.end()) {
    chosen = find([](const CudaBounceBuffer& each) {
      return each.leases_ == 0 && cudaEventQuery(each.last_work_.get()) == cudaSuccess;
    });
  }
  if (chosen == all.end()) {
    chosen = std::ranges::count_if(all, is_here) < max_buffers_per_gpu
                 ? all.emplace(all.end(), pool.threads)
                 : find(is_here);
  }
  all.splice(all.end(), all, chosen);
  CudaBounceBuffer& bounce = *chosen;
  bounce.ordinal_ = ordinal;
  bounce.stream_id_ = id;
  ++bounce.leases_;
  lock.unlock();

  bounce.mutex_.lock();
  bounce.stream_ = stream;
  std::shared_ptr<CudaBounceBuffer> leased(&bounce, [](CudaBounceBuffer* ended) {
    cudaEventRecord(ended->last_work_.get(), ended->stream_);
    ended->mutex_.unlock();
    const std::lock_guard releasing(pool.mutex);
    --ended->leases_;
  });
  check_cuda(cudaStreamWaitEvent(stream, bounce.last_work_.get()), "order two streams");
  return leased;
}

}  // namespace
}  // namespace headrace::device::cuda

namespace headrace::device {

std::shared_ptr<BounceBuffer> lease_bounce_buffer(void* stream) {
  return cuda::CudaBounceBuffer::lease(static_cast<cudaStream_t>(stream));
}

}  // namespace headrace::device
