#include "deferred_device.hpp"

#include <gtest/gtest.h>

#include <cstring>

#include "arithmetic.hpp"
#include "host_device.hpp"
#include "store.hpp"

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

class FutureFence final : public Fence {
 public:
  explicit FutureFence(std::future<void> done) : done_(std::move(done)) {}
  void wait() override { done_.get(); }

 private:
  std::future<void> done_;
};

class CallbackPin final : public Pin {
 public:
  explicit CallbackPin(std::function<void()> unpin) : unpin_(std::move(unpin)) {}
  CallbackPin(const CallbackPin&) = delete;
  CallbackPin& operator=(const CallbackPin&) = delete;
  ~CallbackPin() override { unpin_(); }

 private:
  std::function<void()> unpin_;
};

}  // namespace

class DeferredGpu::Front final : public Device {
 public:
  Front(DeferredGpu& gpu, DeviceId id) : gpu_(gpu), traits_{id, std::nullopt} {}

  const DeviceTraits& traits() const override { return traits_; }
  Region allocate(std::uint64_t bytes) override { return gpu_.allocate(bytes, traits_.id); }
  std::uint64_t free_bytes() override {
    const std::lock_guard lock(gpu_.mutex_);
    return gpu_.faults_.capacity - gpu_.usage_.allocated;
  }
  std::unique_ptr<Pin> pin(const Landing& memory) override { return gpu_.pin(memory); }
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
  std::unique_ptr<Fence> deliver(const Landing& source, const Cargo& cargo, Hurry hurry) override {
    return gpu_.queue(Step::deliver, source, cargo, hurry);
  }
  std::unique_ptr<Fence> collect(const Landing& target, const Cargo& cargo, Hurry hurry) override {
    return gpu_.queue(Step::collect, target, cargo, hurry);
  }
  std::unique_ptr<Fence> sum(const Cargo& cargo) override {
    return gpu_.queue(Step::sum, {}, cargo, Hurry::no);
  }
  std::unique_ptr<Fence> capture(std::span<const Capture> captures, void* stream) override {
    const Stream earlier = stream == nullptr ? Stream() : *static_cast<Stream*>(stream);
    return std::make_unique<FutureFence>(std::async(
        std::launch::async, [this, earlier, all = std::vector(captures.begin(), captures.end())] {
          if (earlier.valid()) earlier.wait();
          for (const auto& [landing, pieces] : all) collect(landing, {pieces}, Hurry::yes);
        }));
  }

 private:
  DeferredGpu& gpu_;
  DeviceTraits traits_;
};

DeferredGpu::DeferredGpu(std::uint64_t seed)
    : memory_(sparse_memory(arena_size)),
      addresses_(arena_size, PROT_NONE, MAP_SHARED, memory_.get()),
      contents_(arena_size, PROT_READ | PROT_WRITE, MAP_SHARED, memory_.get()),
      host_(open_host_device()),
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

std::unique_ptr<Device> DeferredGpu::open(DeviceId id) {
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
  usage_.most_allocated = std::max(usage_.most_allocated, usage_.allocated += bytes);
  std::shared_ptr<void> owner(address, [this, bytes](std::byte* freed) {
    const std::lock_guard freeing(mutex_);
    allocations_.erase(freed);
    usage_.allocated -= bytes;
  });
  return {address, bytes, id, std::move(owner)};
}

std::unique_ptr<Pin> DeferredGpu::pin(const Landing& memory) {
  std::unique_lock lock(mutex_);
  if (const auto hold = faults_.hold_mappings; memory.is_mapping && hold.valid()) {
    lock.unlock();
    hold.wait_for(std::chrono::seconds(10));
    lock.lock();
  }
  if (memory.is_mapping && faults_.refuse_mappings)
    throw Refusal({"mapping_refused", "A test says so.", ""});
  if (!memory.is_mapping && faults_.refuse_slots)
    throw Refusal({"pinning_refused", "A test says so.", ""});
  pins_[memory.bytes.data()] = memory.bytes.size();
  usage_.most_pinned = std::max(usage_.most_pinned, usage_.pinned += memory.bytes.size());
  return std::make_unique<CallbackPin>([this, bytes = memory.bytes] {
    const std::lock_guard unpinning(mutex_);
    pins_.erase(bytes.data());
    usage_.pinned -= bytes.size();
  });
}

std::unique_ptr<Fence> DeferredGpu::queue(Step step, const Landing& source, const Cargo& cargo,
                                          Hurry hurry) {
  std::unique_lock lock(mutex_);
  waiting_.push_back({step,
                      source,
                      {cargo.pieces.begin(), cargo.pieces.end()},
                      cargo.segments,
                      faults_.failing_delivery-- == 0,
                      {}});
  ++usage_.unfinished;
  queued_.notify_one();
  auto fence = std::make_unique<FutureFence>(waiting_.back().done.get_future());
  if (hurry == Hurry::no) return fence;
  lock.unlock();
  fence->wait();
  return nullptr;
}

void DeferredGpu::run() {
  for (;;) {
    std::unique_lock lock(mutex_);
    queued_.wait(lock, [&] { return stopping_ || !waiting_.empty(); });
    if (waiting_.empty()) return;
    // Lets others queue up, so that there is an order to upset.
    queued_.wait_for(lock, std::chrono::microseconds(random_() % 300),
                     [&] { return waiting_.size() > 4; });
    std::swap(waiting_[random_() % waiting_.size()], waiting_.back());
    Delivery delivery = std::move(waiting_.back());
    waiting_.pop_back();
    lock.unlock();
    try {
      perform(delivery);
      delivery.done.set_value();
    } catch (...) {
      delivery.done.set_exception(std::current_exception());
    }
  }
}

void DeferredGpu::perform(Delivery& delivery) {
  const std::lock_guard lock(mutex_);
  --usage_.unfinished;
  if (delivery.fails) throw Error(ErrorKind::device, "the pretended GPU failed");
  auto& source = delivery.source.bytes;
  if (delivery.source.on_device) {
    EXPECT_TRUE(within(allocations_, source.data())) << "a slot was freed too early";
    source = {reveal(source.data()), source.size()};
  } else if (delivery.step != Step::sum) {
    EXPECT_TRUE(faults_.refuse_slots || within(pins_, source.data())) << "a slot is not pinned";
  }
  for (Piece& piece : delivery.pieces) {
    if (piece.is_filler()) continue;
    EXPECT_TRUE(within(allocations_, piece.first_target())) << "a target was freed too early";
    piece.target = reveal(piece.target);
  }
  const Cargo cargo{delivery.pieces, delivery.segments};
  if (delivery.step == Step::sum) {
    host_->sum(cargo);
  } else if (delivery.step == Step::collect) {
    host_->collect(delivery.source, cargo, Hurry::no);
  } else {
    host_->deliver(delivery.source, cargo, Hurry::no);
    if (!delivery.source.is_mapping) std::memset(source.data(), 0xa5, source.size());
  }
}

}  // namespace headrace::test
