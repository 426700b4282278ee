// cuFile's stream-ordered calls.
#include <algorithm>
#include <map>

#include "calls.hpp"
#include "device/bounce_buffer.hpp"
#include "device/cuda/context.hpp"
#include "process.hpp"

namespace headrace::dropin {
namespace {

using device::BounceBuffer;

struct Streams {
  std::mutex mutex;
  std::map<void*, unsigned> flags;
};

Streams& streams() {
  static auto& all = *new Streams;
  return all;
}

unsigned flags_of(void* stream) {
  const std::lock_guard lock(streams().mutex);
  const auto found = streams().flags.find(stream);
  return found == streams().flags.end() ? 0 : found->second;
}

// Lists one copy, and returns its host memory.
std::byte* set_copy(BounceBuffer& bounce, std::byte* device_memory, size_t size) {
  std::byte* const host_memory =
      bounce.memory() + reinterpret_cast<std::uintptr_t>(device_memory) % BounceBuffer::alignment;
  bounce.clear_copies();
  bounce.add_copy(device_memory, host_memory, size);
  return host_memory;
}

struct Arguments {
  Direction direction;
  void* base;
  size_t* size;
  off_t* offset;
  off_t* buffer_offset;
  ssize_t* result;
};

// One stream-ordered call, split into steps that each fit a BounceBuffer. The stream runs the steps
// one at a time.
class Operation {
 public:
  Operation(std::shared_ptr<const FileHandle> file, const Arguments& arguments, unsigned fixed,
            DeviceId device)
      : file_(std::move(file)), arguments_(arguments), fixed_(fixed), device_(device) {}

  size_t max_size() const { return max_size_; }

  // Runs the whole call in one step. For host memory, which needs no bounce buffer.
  void transfer_whole() {
    begin();
    attempt([&] { return Region{start(), size_}; });
  }

  void read_step(BounceBuffer& bounce) {
    std::byte* target = begin();
    const size_t before = transferred_;
    attempt([&] { return Region{set_copy(bounce, target, 0), step_size()}; });
    set_copy(bounce, target, transferred_ - before);
  }

  void prepare_write_step(BounceBuffer& bounce) {
    std::byte* source = begin();
    host_bytes_ = set_copy(bounce, source, step_size());
  }

  void write_step() {
    attempt([&] { return Region{host_bytes_, step_size()}; });
  }

 private:
  std::byte* start() const { return static_cast<std::byte*>(arguments_.base) + buffer_offset_; }
  size_t step_size() const {
    return has_ended_ ? 0 : std::min(size_ - transferred_, BounceBuffer::capacity);
  }

  // Returns the next byte of the program's buffer. The first call reads the arguments that the
  // program may change until the stream reaches the call.
  std::byte* begin() {
    if (!std::exchange(has_begun_, true)) {
      if ((fixed_ & fixed_size) == 0) size_ = *arguments_.size;
      if ((fixed_ & fixed_file_offset) == 0) offset_ = *arguments_.offset;
      if ((fixed_ & fixed_buffer_offset) == 0) buffer_offset_ = *arguments_.buffer_offset;
      has_ended_ = size_ > max_size_ || offset_ < 0 ||
                   !process().buffers.is_in_bounds(arguments_.base, size_, buffer_offset_);
      if (has_ended_) *arguments_.result = -invalid_value;
    }
    return has_ended_ ? nullptr : start() + transferred_;
  }

  template <class HostMemory>
  void attempt(HostMemory host_memory) {
    if (has_ended_) return;
    try {
      const Region memory = host_memory();
      const auto count = static_cast<size_t>(file_->transfer_by_engine(
          {arguments_.direction, nullptr, memory, offset_ + static_cast<off_t>(transferred_)},
          device_));
      transferred_ += count;
      has_ended_ = count < memory.size || transferred_ == size_;
      if (has_ended_) *arguments_.result = static_cast<ssize_t>(transferred_);
    } catch (...) {
      const ssize_t failure = current_failure();
      *arguments_.result = is_code(failure) ? failure : -1;
      has_ended_ = true;
    }
  }

  const std::shared_ptr<const FileHandle> file_;
  const Arguments arguments_;
  const unsigned fixed_;
  const DeviceId device_;
  const size_t max_size_ = *arguments_.size;
  size_t size_ = max_size_;
  off_t offset_ = *arguments_.offset;
  off_t buffer_offset_ = *arguments_.buffer_offset;
  size_t transferred_ = 0;
  std::byte* host_bytes_ = nullptr;
  bool has_begun_ = false;
  bool has_ended_ = false;
};

void queue(const std::shared_ptr<Operation>& operation, Direction direction, BounceBuffer& bounce) {
  size_t left = operation->max_size();
  do {
    const size_t max_size = std::min(left, BounceBuffer::capacity);
    left -= max_size;
    if (direction == Direction::read) {
      bounce.enqueue_blocking([operation, &bounce] { operation->read_step(bounce); });
      bounce.enqueue_copies(true, max_size);
    } else {
      bounce.enqueue([operation, &bounce] { operation->prepare_write_step(bounce); });
      bounce.enqueue_copies(false, max_size);
      bounce.enqueue_blocking([operation] { operation->write_step(); });
    }
  } while (left > 0);
}

// Passes a call to NVIDIA's library. Its DMA counters cannot be sampled around a call that runs
// later, so the bytes are reported as `unconfirmed`.
Status submit_to_nvidia(void* nvidia_handle, const Arguments& call, DeviceId device, void* stream) {
  const Calls& nvidia = *process().nvidia();
  const auto start =
      call.direction == Direction::read ? nvidia.cuFileReadAsync : nvidia.cuFileWriteAsync;
  expect(start != nullptr, async_not_supported);
  process().buffers.share(call.base);
  if (const unsigned flags = flags_of(stream); flags != 0)
    nvidia.cuFileStreamRegister(stream, flags);
  const size_t size = *call.size;
  const Status status = start(nvidia_handle, call.base, call.size, call.offset, call.buffer_offset,
                              call.result, stream);
  if (status.code != ok) return status;
  process().recorder.add(
      call.direction, device,
      {.bytes = size, .storage_bytes = size, .routes = {{Route::unconfirmed, size}}});
  return {};
}

Status submit(void* handle, const Arguments& call, void* stream) {
  expect(call.base != nullptr && call.size != nullptr && call.offset != nullptr &&
         call.buffer_offset != nullptr && call.result != nullptr);
  auto file = process().files.find(handle);
  const DeviceId device = DeviceId::of(call.base);
  if (void* nvidia_handle = file->nvidia_handle_for(call.direction, device)) {
    return submit_to_nvidia(nvidia_handle, call, device, stream);
  }
  cudaStreamCaptureStatus capture{};
  device::cuda::check_cuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture),
                           "examine the stream");
  expect(capture == cudaStreamCaptureStatusNone, async_not_supported);

  const auto operation =
      std::make_shared<Operation>(std::move(file), call, flags_of(stream), device);
  const auto bounce = device::lease_bounce_buffer(stream);
  if (device.is_host()) {
    bounce->enqueue_blocking([operation] { operation->transfer_whole(); });
  } else {
    queue(operation, call.direction, *bounce);
  }
  return {};
}

}  // namespace

Status cuFileStreamRegister(void* stream, unsigned flags) {
  expect(flags < 16);
  const std::lock_guard lock(streams().mutex);
  streams().flags[stream] = flags;
  return {};
}

Status cuFileStreamDeregister(void* stream) {
  const Calls* nvidia = process().nvidia();
  if (nvidia != nullptr && nvidia->cuFileStreamDeregister != nullptr &&
      nvidia->cuFileUseCount() > 0) {
    nvidia->cuFileStreamDeregister(stream);
  }
  const std::lock_guard lock(streams().mutex);
  streams().flags.erase(stream);
  return {};
}

Status cuFileReadAsync(void* handle, void* base, size_t* size, off_t* offset, off_t* buffer_offset,
                       ssize_t* result, void* stream) {
  return submit(handle, {Direction::read, base, size, offset, buffer_offset, result}, stream);
}

Status cuFileWriteAsync(void* handle, void* base, size_t* size, off_t* offset, off_t* buffer_offset,
                        ssize_t* result, void* stream) {
  return submit(handle, {Direction::write, base, size, offset, buffer_offset, result}, stream);
}

}  // namespace headrace::dropin
