// The calls that run in a stream's order.
#include <algorithm>
#include <map>

#include "calls.hpp"
#include "process.hpp"
#include "stage.hpp"

namespace headrace::dropin {
namespace {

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

struct Arguments {
  Direction direction;
  void* base;
  size_t* size;
  off_t* offset;
  off_t* skip;
  ssize_t* result;
};

// One call, which goes through a stage in steps. The stream runs its steps one at a time.
class Operation {
 public:
  Operation(std::shared_ptr<const FileHandle> file, const Arguments& late, unsigned fixed,
            DeviceId device)
      : file_(std::move(file)), late_(late), fixed_(fixed), device_(device) {}

  size_t most() const { return most_; }

  /// A whole call, for host memory.
  void move_whole() {
    begin();
    attempt([&] { return Region{start(), size_}; });
  }

  void read_step(Stage& stage) {
    std::byte* target = begin();
    const size_t before = moved_;
    attempt([&] { return Region{stage.aim(target, 0), step_size()}; });
    stage.aim(target, moved_ - before);
  }

  void aim_write_step(Stage& stage) {
    std::byte* source = begin();
    staged_ = stage.aim(source, step_size());
  }

  void write_step() {
    attempt([&] { return Region{staged_, step_size()}; });
  }

 private:
  std::byte* start() const { return static_cast<std::byte*>(late_.base) + skip_; }
  size_t step_size() const { return has_ended_ ? 0 : std::min(size_ - moved_, Stage::capacity); }

  // Reads the late arguments, the first time. Gives the next byte of the program's memory.
  std::byte* begin() {
    if (!std::exchange(has_begun_, true)) {
      if ((fixed_ & fixed_size) == 0) size_ = *late_.size;
      if ((fixed_ & fixed_file_offset) == 0) offset_ = *late_.offset;
      if ((fixed_ & fixed_buffer_offset) == 0) skip_ = *late_.skip;
      has_ended_ =
          size_ > most_ || offset_ < 0 || !process().buffers.holds(late_.base, size_, skip_);
      if (has_ended_) *late_.result = -invalid_value;
    }
    return has_ended_ ? nullptr : start() + moved_;
  }

  template <class HostMemory>
  void attempt(HostMemory host_memory) {
    if (has_ended_) return;
    try {
      const Region memory = host_memory();
      const auto count = static_cast<size_t>(file_->move_by_engine(
          {late_.direction, nullptr, memory, offset_ + static_cast<off_t>(moved_)}, device_));
      moved_ += count;
      has_ended_ = count < memory.size || moved_ == size_;
      if (has_ended_) *late_.result = static_cast<ssize_t>(moved_);
    } catch (...) {
      const ssize_t failure = current_failure();
      *late_.result = is_code(failure) ? failure : -1;
      has_ended_ = true;
    }
  }

  const std::shared_ptr<const FileHandle> file_;
  const Arguments late_;
  const unsigned fixed_;
  const DeviceId device_;
  const size_t most_ = *late_.size;
  size_t size_ = most_;
  off_t offset_ = *late_.offset;
  off_t skip_ = *late_.skip;
  size_t moved_ = 0;
  std::byte* staged_ = nullptr;
  bool has_begun_ = false;
  bool has_ended_ = false;
};

void queue(const std::shared_ptr<Operation>& operation, Direction direction, Stage& stage) {
  size_t left = operation->most();
  do {
    const size_t most = std::min(left, Stage::capacity);
    left -= most;
    if (direction == Direction::read) {
      stage.then_wait_for([operation, &stage] { operation->read_step(stage); });
      stage.then_copy(true, most);
    } else {
      stage.then([operation, &stage] { operation->aim_write_step(stage); });
      stage.then_copy(false, most);
      stage.then_wait_for([operation] { operation->write_step(); });
    }
  } while (left > 0);
}

// Its counters cannot be read around a call that runs later, so these bytes are `unconfirmed`.
Status hand_over(void* theirs, const Arguments& call, DeviceId device, void* stream) {
  const Calls& nvidia = *process().nvidia();
  const auto start =
      call.direction == Direction::read ? nvidia.cuFileReadAsync : nvidia.cuFileWriteAsync;
  expect(start != nullptr, async_not_supported);
  process().buffers.share(call.base);
  if (const unsigned flags = flags_of(stream); flags != 0)
    nvidia.cuFileStreamRegister(stream, flags);
  const size_t size = *call.size;
  const Status status =
      start(theirs, call.base, call.size, call.offset, call.skip, call.result, stream);
  if (status.code != ok) return status;
  process().recorder.add(
      call.direction, device,
      {.bytes = size, .storage_bytes = size, .routes = {{Route::unconfirmed, size}}});
  return {};
}

Status submit(void* handle, const Arguments& call, void* stream) {
  expect(call.base != nullptr && call.size != nullptr && call.offset != nullptr &&
         call.skip != nullptr && call.result != nullptr);
  auto file = process().files.find(handle);
  const DeviceId device = DeviceId::of(call.base);
  if (void* theirs = file->handed_over(call.direction, device)) {
    return hand_over(theirs, call, device, stream);
  }
  cudaStreamCaptureStatus capture{};
  check_cuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture),
             "examine the stream");
  expect(capture == cudaStreamCaptureStatusNone, async_not_supported);

  const auto operation =
      std::make_shared<Operation>(std::move(file), call, flags_of(stream), device);
  const auto stage = Stage::lease(static_cast<cudaStream_t>(stream));
  if (device.is_host()) {
    stage->then_wait_for([operation] { operation->move_whole(); });
  } else {
    queue(operation, call.direction, *stage);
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

Status cuFileReadAsync(void* handle, void* base, size_t* size, off_t* offset, off_t* skip,
                       ssize_t* result, void* stream) {
  return submit(handle, {Direction::read, base, size, offset, skip, result}, stream);
}

Status cuFileWriteAsync(void* handle, void* base, size_t* size, off_t* offset, off_t* skip,
                        ssize_t* result, void* stream) {
  return submit(handle, {Direction::write, base, size, offset, skip, result}, stream);
}

}  // namespace headrace::dropin
