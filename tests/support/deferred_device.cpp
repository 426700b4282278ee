#include "deferred_device.hpp"

#include <gtest/gtest.h>

#include <cstring>

#include "device/host/host_device.hpp"
#include "storage/store.hpp"
#include "util/arithmetic.hpp"
#include "util/reason.hpp"

namespace headrace::test {
namespace {

Descriptor sparse_memory(std::uint64_t size) {
  Descriptor memory(memfd_create("deferred-gpu", MFD_CLOEXEC));
  EXPECT_EQ(ftruncate(memory.get(), static_cast<off_t>(size)), 0);
  return memory;
}

bool within(const std::map<const std::byte*, std::uint64_t>& ranges, const std::byte* address) {
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return false;
  --after;
  return address < after->first + after->second;
}

// A conversion on the host flags an overflow with the revealed address of its target, in
// `contents`. A GPU would store the device's address.
void to_device_address(device::OverflowFlag* flag, const Mapping& contents,
                       std::ptrdiff_t reveal_offset) {
  const auto begin = reinterpret_cast<std::uintptr_t>(contents.bytes().data());
  if (flag != nullptr && *flag - begin < contents.bytes().size())
    *flag -= static_cast<std::uintptr_t>(reveal_offset);
}

class FutureFence final : public device::Fence {
 public:
  explicit FutureFence(std::future<std::exception_ptr> done) : done_(std::move(done)) {}
  void wait() override {
    if (const std::exception_ptr error = done_.get()) std::rethrow_exception(error);
  }

 private:
  std::future<std::exception_ptr> done_;
};

class CallbackPin final : public device::Pin {
 public:
  explicit CallbackPin(std::function<void()> unpin) : unpin_(std::move(unpin)) {}
  CallbackPin(const CallbackPin&) = delete;
  CallbackPin& operator=(const CallbackPin&) = delete;
  ~CallbackPin() override { unpin_(); }

 private:
  std::function<void()> unpin_;
};

}  // namespace

class DeferredGpu::Front final : public device::Device {
 public:
  Front(DeferredGpu& gpu, DeviceId id) : gpu_(gpu), traits_{id, std::nullopt, {32 * KiB, 4}} {}

  const device::DeviceTraits& traits() const override { return traits_; }
  Region allocate(std::uint64_t bytes) override { return gpu_.allocate(bytes, traits_.id); }
  std::uint64_t free_bytes() override {
    const std::lock_guard lock(gpu_.mutex_);
    return gpu_.faults_.capacity - gpu_.usage_.allocated;
  }
  std::unique_ptr<device::Pin> pin(const device::BufferView& memory) override {
    return gpu_.pin(memory);
  }
  bool is_idle(void* stream) override {
    return stream == nullptr || static_cast<Stream*>(stream)->wait_for(std::chrono::seconds(0)) ==
                                    std::future_status::ready;
  }
  void after(void* stream, std::function<void()> ready) override {
    const std::lock_guard lock(gpu_.mutex_);
    gpu_.stream_watchers_.emplace_back([work = *static_cast<Stream*>(stream), ready] {
      work.wait();
      ready();
    });
  }
  std::unique_ptr<device::Fence> deliver(const device::BufferView& source,
                                         const device::CopyList& list,
                                         device::CopyMode mode) override {
    return gpu_.queue(Step::deliver, source, list, mode);
  }
  std::unique_ptr<device::Fence> collect(const device::BufferView& target,
                                         const device::CopyList& list,
                                         device::CopyMode mode) override {
    return gpu_.queue(Step::collect, target, list, mode);
  }
  std::unique_ptr<device::Fence> sum(const device::CopyList& list) override {
    return gpu_.queue(Step::sum, {}, list, device::CopyMode::async);
  }
  std::unique_ptr<device::Fence> capture(std::span<const device::Capture> captures,
                                         void* stream) override {
    const Stream earlier = stream == nullptr ? Stream() : *static_cast<Stream*>(stream);
    std::unique_lock lock(gpu_.mutex_);
    const auto before = gpu_.faults_.before_capture;
    lock.unlock();
    return std::make_unique<FutureFence>(std::async(
        std::launch::async, [=, this, all = std::vector(captures.begin(), captures.end())] {
          if (earlier.valid()) earlier.wait();
          for (const auto& [view, pieces] : all) {
            if (before) before(view.offset);
            collect(view, {pieces}, device::CopyMode::blocking);
          }
          return std::exception_ptr();
        }));
  }
  std::unique_ptr<device::Fence> gather(std::span<const device::Gather> gathers,
                                        void* stream) override {
    const Stream earlier = stream == nullptr ? Stream() : *static_cast<Stream*>(stream);
    std::vector<std::function<void()>> calls;
    for (const auto& [records, normalizations, lasts] : gathers) {
      calls.emplace_back([this, how = records,
                          own_normals = std::vector(normalizations.begin(), normalizations.end()),
                          own_lasts = std::vector(lasts.begin(), lasts.end())] {
        gpu_.gather({how, own_normals, own_lasts});
      });
    }
    const auto queue = [this, calls] {
      return later([calls] {
        for (const auto& call : calls) call();
      });
    };
    if (!earlier.valid()) return queue();
    return std::make_unique<FutureFence>(std::async(std::launch::async, [earlier, queue] {
      earlier.wait();
      queue()->wait();
      return std::exception_ptr();
    }));
  }
  void open_decoder(const Region& scratch) override {
    EXPECT_EQ(decoder_scratch_.data, nullptr);
    decoder_scratch_ = scratch;
  }
  std::unique_ptr<device::Fence> decode(const device::BufferView& stored,
                                        const device::FrameList& frames,
                                        const device::CopyList& list,
                                        device::CopyMode /*mode*/) override {
    EXPECT_LE(frames.plain.size, device::max_decoded_size(decoder_scratch_.size));
    return later([=, this, pieces = std::vector(list.pieces.begin(), list.pieces.end())] {
      gpu_.decode(stored, frames, {Step::deliver, {}, pieces, list.segments}, decoder_scratch_);
    });
  }
  std::unique_ptr<device::Fence> encode(const device::EncodeBuffers& buffers,
                                        const device::FrameList& frames,
                                        const device::CopyList& list) override {
    return later([=, this, pieces = std::vector(list.pieces.begin(), list.pieces.end())] {
      gpu_.encode(buffers, frames, {Step::collect, {}, pieces, list.segments});
    });
  }

 private:
  std::unique_ptr<device::Fence> later(std::function<void()> call) {
    return gpu_.queue(Step::call, {}, {}, device::CopyMode::async, std::move(call));
  }

  DeferredGpu& gpu_;
  device::DeviceTraits traits_;
  Region decoder_scratch_;
};

DeferredGpu::DeferredGpu(std::uint64_t seed)
    : memory_(sparse_memory(arena_size)),
      addresses_(arena_size, PROT_NONE, MAP_SHARED, memory_.get()),
      contents_(arena_size, PROT_READ | PROT_WRITE, MAP_SHARED, memory_.get()),
      host_(device::host::open_host_device()),
      random_(seed),
      thread_([this] { run(); }) {}

DeferredGpu::~DeferredGpu() {
  {
    const std::lock_guard lock(mutex_);
    EXPECT_EQ(usage_.allocated, 0U) << "device memory was leaked";
    EXPECT_EQ(usage_.pinned, 0U) << "host memory was left pinned";
    stopping_ = true;
  }
  queued_.notify_all();
  thread_.join();
}

std::unique_ptr<device::Device> DeferredGpu::open(DeviceId id) {
  return std::make_unique<Front>(*this, id);
}

std::byte* DeferredGpu::reveal(std::byte* address) const { return address + reveal_offset(); }

DeferredGpu::Usage DeferredGpu::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

void DeferredGpu::set(const Faults& faults) {
  const std::lock_guard lock(mutex_);
  faults_ = faults;
}

Region DeferredGpu::allocate(std::uint64_t bytes, DeviceId id) {
  const std::lock_guard lock(mutex_);
  if (bytes > faults_.capacity - usage_.allocated || bytes > arena_size - next_address_)
    throw std::bad_alloc();
  std::byte* address = addresses_.bytes().data() + next_address_;
  next_address_ += align_up(bytes + 1, 256);
  allocations_[address] = bytes;
  usage_.peak_allocated = std::max(usage_.peak_allocated, usage_.allocated += bytes);
  std::shared_ptr<void> owner(address, [this, bytes](std::byte* freed) {
    const std::lock_guard freeing(mutex_);
    allocations_.erase(freed);
    usage_.allocated -= bytes;
  });
  return {address, bytes, id, std::move(owner)};
}

std::unique_ptr<device::Pin> DeferredGpu::pin(const device::BufferView& memory) {
  std::unique_lock lock(mutex_);
  if (const auto hold = faults_.hold_mappings; memory.is_mapping && hold.valid()) {
    lock.unlock();
    hold.wait_for(std::chrono::seconds(10));
    lock.lock();
  }
  if (memory.is_mapping && faults_.refuse_mappings)
    throw RouteUnavailable({"mapping_refused", "A test says so.", ""});
  if (!memory.is_mapping && faults_.refuse_slots)
    throw RouteUnavailable({"pinning_refused", "A test says so.", ""});
  pins_[memory.bytes.data()] = memory.bytes.size();
  usage_.peak_pinned = std::max(usage_.peak_pinned, usage_.pinned += memory.bytes.size());
  return std::make_unique<CallbackPin>([this, bytes = memory.bytes] {
    const std::lock_guard unpinning(mutex_);
    pins_.erase(bytes.data());
    usage_.pinned -= bytes.size();
  });
}

std::unique_ptr<device::Fence> DeferredGpu::queue(Step step, const device::BufferView& source,
                                                  const device::CopyList& list,
                                                  device::CopyMode mode,
                                                  std::function<void()> call) {
  std::unique_lock lock(mutex_);
  waiting_.push_back({step,
                      source,
                      {list.pieces.begin(), list.pieces.end()},
                      list.segments,
                      faults_.failing_delivery-- == 0,
                      std::move(call),
                      {}});
  ++usage_.unfinished;
  queued_.notify_one();
  auto fence = std::make_unique<FutureFence>(waiting_.back().done.get_future());
  if (mode != device::CopyMode::blocking) return fence;
  lock.unlock();
  fence->wait();
  return nullptr;
}

void DeferredGpu::run() {
  for (;;) {
    std::unique_lock lock(mutex_);
    queued_.wait(lock, [&] { return stopping_ || !waiting_.empty(); });
    if (waiting_.empty()) return;
    // Lets other deliveries queue up, so that they can run out of order.
    queued_.wait_for(lock, std::chrono::microseconds(random_() % 300),
                     [&] { return waiting_.size() > 4; });
    std::swap(waiting_[random_() % waiting_.size()], waiting_.back());
    Delivery delivery = std::move(waiting_.back());
    waiting_.pop_back();
    lock.unlock();
    std::exception_ptr error;
    try {
      perform(delivery);
    } catch (...) {
      error = std::current_exception();
    }
    // As a value, so that this thread keeps no share: TSan cannot see an exception's use count.
    delivery.done.set_value(std::move(error));
  }
}

void DeferredGpu::perform(Delivery& delivery) {
  const std::lock_guard lock(mutex_);
  --usage_.unfinished;
  if (delivery.fails) throw Error(ErrorKind::device, "the pretended GPU failed");
  if (delivery.step == Step::call) return delivery.call();
  move(delivery);
}

void DeferredGpu::move(Delivery& delivery) {
  auto& source = delivery.source.bytes;
  if (delivery.source.on_device) {
    EXPECT_TRUE(within(allocations_, source.data())) << "a slot was freed too early";
    source = {reveal(source.data()), source.size()};
  } else if (delivery.step != Step::sum) {
    EXPECT_TRUE(faults_.refuse_slots || within(pins_, source.data())) << "a slot is not pinned";
  }
  for (device::Piece& piece : delivery.pieces) {
    if (piece.is_checksum_only()) continue;
    EXPECT_TRUE(within(allocations_, piece.first_target())) << "a target was freed too early";
    piece.target = reveal(piece.target);
  }
  const device::CopyList list{delivery.pieces, delivery.segments};
  if (delivery.step == Step::sum) {
    host_->sum(list);
  } else if (delivery.step == Step::collect) {
    host_->collect(delivery.source, list, device::CopyMode::async);
  } else {
    host_->deliver(delivery.source, list, device::CopyMode::async);
    for (const device::Piece& piece : delivery.pieces)
      to_device_address(piece.transform.overflow, contents_, reveal_offset());
    if (!delivery.source.is_mapping) std::memset(source.data(), 0xa5, source.size());
  }
}

std::span<std::byte> DeferredGpu::reveal(const std::byte* address, std::size_t size) const {
  EXPECT_TRUE(size == 0 ||
              (within(allocations_, address) && within(allocations_, address + size - 1)));
  return {reveal(const_cast<std::byte*>(address)), size};
}

void DeferredGpu::decode(device::BufferView stored, const device::FrameList& frames, Delivery rest,
                         const Region& scratch) {
  if (stored.on_device) {
    stored.bytes = reveal(stored.bytes.data(), stored.bytes.size());
  } else {
    EXPECT_TRUE(faults_.refuse_slots || within(pins_, stored.bytes.data()))
        << "a slot is not pinned";
  }
  const auto plain = reveal(scratch.data, frames.plain.size);
  for (device::CodedFrame& frame : frames.frames) {
    frame.verdict = codec::decode_frame(
        Codec::ans, frame.entry,
        stored.bytes.subspan(frame.stored_offset, frame.entry.stored_size(frame.plain_size)),
        plain.subspan(frame.plain_offset, frame.plain_size));
  }
  std::ranges::fill(stored.bytes, std::byte{0xa5});
  rest.source = {{scratch.data, plain.size()}, frames.plain.offset, false, true};
  move(rest);
}

void DeferredGpu::encode(const device::EncodeBuffers& buffers, const device::FrameList& frames,
                         Delivery first) {
  ASSERT_LE(frames.frames.size(), device::max_encoded_frames);
  ASSERT_LE(frames.plain.size, buffers.plain.size());
  ASSERT_GE(buffers.work.size(), buffers.plain.size() + device::EncodeBuffers::work_extra);
  first.source = {buffers.plain, frames.plain.offset, false, true};
  move(first);
  std::ranges::fill(
      reveal(buffers.work.data(), frames.plain.size + device::EncodeBuffers::work_extra),
      std::byte{0xa5});
  const auto plain = reveal(buffers.plain.data(), frames.plain.size);
  auto room = reveal(buffers.stored.data(), buffers.stored.size());
  for (device::CodedFrame& frame : frames.frames) {
    ASSERT_LE(codec::max_stored_size(frame.plain_size), room.size());
    frame.entry =
        codec::encode_frame(Codec::ans, frame.entry.planes,
                            plain.subspan(frame.plain_offset, frame.plain_size), room.data());
    room = room.subspan(frame.entry.stored_size(frame.plain_size));
  }
  usage_.encoded_frames += frames.frames.size();
}

void DeferredGpu::gather(device::Gather gather) {
  device::RecordGather& how = gather.records;
  how.ring = reveal(how.ring, how.capacity * how.elements * how.element.from_width).data();
  how.target = reveal(how.target, how.count * how.elements * how.element.to_width).data();
  host_->gather({&gather, 1}, nullptr);
}

}  // namespace headrace::test
