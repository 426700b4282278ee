#include "stage.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <list>

#include "calls.hpp"
#include "gpu.hpp"
#include "process.hpp"

namespace headrace::dropin {
namespace {

constexpr std::ptrdiff_t most_stages_on_a_gpu = 16;
constexpr std::size_t margin = 4096;  // after the bytes: room for their misalignment, then Control

struct Stages {
  std::mutex mutex;
  std::list<Stage> by_last_use;
};

// The runtime has no such call.
void wait_until_at_least(cudaStream_t stream, std::uint32_t* word, std::uint32_t value) {
  static const auto wait = reinterpret_cast<int (*)(cudaStream_t, void*, std::uint32_t, unsigned)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuStreamWaitValue32_v2"));
  expect(wait != nullptr && wait(stream, word, value, 0) == 0, cuda_driver_error);
}

}  // namespace

Stage::Stage() {
  void* memory = nullptr;
  check_cuda(cudaHostAlloc(&memory, capacity + margin, cudaHostAllocMapped), "pin host memory");
  memory_ = static_cast<std::byte*>(memory);
  control_ = new (memory_ + capacity + margin / 2) Control{};
}

std::shared_ptr<Stage> Stage::lease(cudaStream_t stream) {
  static auto& stages = *new Stages;
  const int ordinal = current_gpu_ordinal();
  unsigned long long id = 0;
  check_cuda(cudaStreamGetId(stream, &id), "examine the stream");

  std::unique_lock lock(stages.mutex);
  auto& all = stages.by_last_use;
  const auto is_here = [&](const Stage& each) { return each.ordinal_ == ordinal; };
  const auto find = [&](auto suits) {
    return std::ranges::find_if(all,
                                [&](const Stage& each) { return is_here(each) && suits(each); });
  };
  auto chosen = find([&](const Stage& each) { return each.stream_id_ == id; });
  if (chosen == all.end()) {
    chosen = find([](const Stage& each) {
      return each.leases_ == 0 && cudaEventQuery(each.last_work_.get()) == cudaSuccess;
    });
  }
  if (chosen == all.end()) {
    chosen = std::ranges::count_if(all, is_here) < most_stages_on_a_gpu ? all.emplace(all.end())
                                                                        : find(is_here);
  }
  all.splice(all.end(), all, chosen);
  Stage& stage = *chosen;
  stage.ordinal_ = ordinal;
  stage.stream_id_ = id;
  ++stage.leases_;
  lock.unlock();

  stage.mutex_.lock();
  stage.stream_ = stream;
  std::shared_ptr<Stage> leased(&stage, [](Stage* ended) {
    cudaEventRecord(ended->last_work_.get(), ended->stream_);
    ended->mutex_.unlock();
    const std::lock_guard releasing(stages.mutex);
    --ended->leases_;
  });
  check_cuda(cudaStreamWaitEvent(stream, stage.last_work_.get()), "order two streams");
  return leased;
}

void Stage::then(std::function<void()> call) { after_stream(stream_, std::move(call)); }

void Stage::then_wait_for(std::function<void()> call) {
  const std::uint32_t number = calls_queued_ + 1;
  then([this, number, call = std::move(call)] {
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

void Stage::then_copy(bool to_device, std::size_t most) {
  check_cuda(launch_late_copy(control_, to_device, most, stream_), "launch a kernel");
}

std::byte* Stage::aim(std::byte* device_memory, std::size_t size) {
  control_->device_memory = device_memory;
  control_->size = size;
  return control_->host_memory = memory_ + reinterpret_cast<std::uintptr_t>(device_memory) % 16;
}

}  // namespace headrace::dropin
