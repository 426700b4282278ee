#include "bounce_buffer.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <list>

#include "calls.hpp"
#include "device/gpu.hpp"
#include "process.hpp"

namespace headrace::dropin {
namespace {

constexpr std::ptrdiff_t max_buffers_per_gpu = 16;
constexpr std::size_t margin = 4096;  // extra room for misalignment, followed by Control

struct BounceBufferPool {
  std::mutex mutex;
  std::list<BounceBuffer> by_last_use;
};

// Calls the driver's cuStreamWaitValue32, which has no equivalent in the CUDA runtime.
void wait_until_at_least(cudaStream_t stream, std::uint32_t* word, std::uint32_t value) {
  static const auto wait = reinterpret_cast<int (*)(cudaStream_t, void*, std::uint32_t, unsigned)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuStreamWaitValue32_v2"));
  expect(wait != nullptr && wait(stream, word, value, 0) == 0, cuda_driver_error);
}

}  // namespace

BounceBuffer::BounceBuffer() {
  void* memory = nullptr;
  device::cuda::check_cuda(cudaHostAlloc(&memory, capacity + margin, cudaHostAllocMapped),
                           "pin host memory");
  memory_ = static_cast<std::byte*>(memory);
  control_ = new (memory_ + capacity + margin / 2) Control{};
}

std::shared_ptr<BounceBuffer> BounceBuffer::lease(cudaStream_t stream) {
  static auto& pool = *new BounceBufferPool;
  const int ordinal = device::current_gpu_ordinal();
  unsigned long long id = 0;
  device::cuda::check_cuda(cudaStreamGetId(stream, &id), "examine the stream");

  std::unique_lock lock(pool.mutex);
  auto& all = pool.by_last_use;
  const auto is_here = [&](const BounceBuffer& each) { return each.ordinal_ == ordinal; };
  const auto find = [&](auto predicate) {
    return std::ranges::find_if(
        all, [&](const BounceBuffer& each) { return is_here(each) && predicate(each); });
  };
  auto chosen = find([&](const BounceBuffer& each) { return each.stream_id_ == id; });
  if (chosen == all.end()) {
    chosen = find([](const BounceBuffer& each) {
      return each.leases_ == 0 && cudaEventQuery(each.last_work_.get()) == cudaSuccess;
    });
  }
  if (chosen == all.end()) {
    chosen = std::ranges::count_if(all, is_here) < max_buffers_per_gpu ? all.emplace(all.end())
                                                                       : find(is_here);
  }
  all.splice(all.end(), all, chosen);
  BounceBuffer& bounce = *chosen;
  bounce.ordinal_ = ordinal;
  bounce.stream_id_ = id;
  ++bounce.leases_;
  lock.unlock();

  bounce.mutex_.lock();
  bounce.stream_ = stream;
  std::shared_ptr<BounceBuffer> leased(&bounce, [](BounceBuffer* ended) {
    cudaEventRecord(ended->last_work_.get(), ended->stream_);
    ended->mutex_.unlock();
    const std::lock_guard releasing(pool.mutex);
    --ended->leases_;
  });
  device::cuda::check_cuda(cudaStreamWaitEvent(stream, bounce.last_work_.get()),
                           "order two streams");
  return leased;
}

void BounceBuffer::enqueue(std::function<void()> call) {
  device::after_stream(stream_, std::move(call));
}

void BounceBuffer::enqueue_blocking(std::function<void()> call) {
  const std::uint32_t number = calls_queued_ + 1;
  enqueue([this, number, call = std::move(call)] {
    const auto task = [this, number, call] {
      call();
      std::atomic_ref(control_->calls_ended).store(number);
    };
    try {
      process().pool.submit(task);
    } catch (...) {
      task();
    }
  });
  calls_queued_ = number;
  wait_until_at_least(stream_, &control_->calls_ended, number);
}

void BounceBuffer::enqueue_copy(bool to_device, std::size_t max_size) {
  device::cuda::check_cuda(launch_late_copy(control_, to_device, max_size, stream_),
                           "launch a kernel");
}

std::byte* BounceBuffer::set_copy(std::byte* device_memory, std::size_t size) {
  control_->device_memory = device_memory;
  control_->size = size;
  return control_->host_memory = memory_ + reinterpret_cast<std::uintptr_t>(device_memory) % 16;
}

}  // namespace headrace::dropin
