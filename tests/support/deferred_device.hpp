// A stand-in for a GPU that is as unforgiving as the Device contract allows.
//
// Its memory faults when the host touches it. It runs deliveries late, in seeded order, and
// afterwards poisons their source. It fails the test if a source is unpinned, or a target is
// freed, while a delivery still needs it. It codes frames as late, with the CPU's codec, and
// poisons the scratch that a GPU would use.
#pragma once

#include <condition_variable>
#include <future>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "device/device.hpp"
#include "device/record_gather.hpp"
#include "util/handles.hpp"

namespace headrace::test {

/// The pretended hardware, which outlives the devices that are opened on it. Thread-safe.
class DeferredGpu {
 public:
  /// What a stream handle points to: it is ready when the stream's work has ended.
  using Stream = std::shared_future<void>;

  struct Usage {
    std::uint64_t allocated = 0;
    std::uint64_t pinned = 0;
    std::uint64_t peak_allocated = 0;
    std::uint64_t peak_pinned = 0;
    std::size_t unfinished = 0;  ///< Deliveries.
    std::size_t encoded_frames = 0;
  };

  struct Faults {
    bool refuse_slots = false;
    bool refuse_mappings = false;
    int failing_delivery = -1;  ///< Counted from 0.
    std::uint64_t capacity = arena_size;
    std::shared_future<void> hold_mappings;  ///< No mapping is pinned until it is ready.
    /// Is called before a snapshot's slab with this offset is filled.
    std::function<void(std::uint64_t)> before_capture;
  };

  explicit DeferredGpu(std::uint64_t seed);
  DeferredGpu(const DeferredGpu&) = delete;
  DeferredGpu& operator=(const DeferredGpu&) = delete;
  ~DeferredGpu();

  std::unique_ptr<device::Device> open(DeviceId id);
  /// Where the host can reach a device address.
  std::byte* reveal(std::byte* address) const;
  std::ptrdiff_t reveal_offset() const {
    return contents_.bytes().data() - addresses_.bytes().data();
  }
  Usage usage() const;
  void set(const Faults& faults);

 private:
  static constexpr std::uint64_t arena_size = std::uint64_t{4} << 30U;
  class Front;
  enum class Step : std::uint8_t { deliver, collect, sum, call };
  struct Delivery {
    Step step = Step::deliver;
    device::BufferView source;
    std::vector<device::Piece> pieces;
    std::span<device::Segment> segments;
    bool fails = false;
    std::function<void()> call;
    std::promise<std::exception_ptr> done;
  };

  Region allocate(std::uint64_t bytes, DeviceId id);
  std::unique_ptr<device::Pin> pin(const device::BufferView& memory);
  std::unique_ptr<device::Fence> queue(Step step, const device::BufferView& source,
                                       const device::CopyList& list, device::CopyMode mode,
                                       std::function<void()> call = {});
  void run();
  void perform(Delivery& delivery);
  void move(Delivery& delivery);
  void decode(device::BufferView stored, const device::FrameList& frames, Delivery rest,
              const Region& scratch);
  void encode(const device::EncodeBuffers& buffers, const device::FrameList& frames,
              Delivery first);
  void gather(device::Gather gather);
  /// Fails the test unless all of it is allocated.
  std::span<std::byte> reveal(const std::byte* address, std::size_t size) const;

  const Descriptor memory_;
  const Mapping addresses_;  // no access
  const Mapping contents_;   // the same pages, readable and writable
  const std::unique_ptr<device::Device> host_;

  mutable std::mutex mutex_;
  std::condition_variable queued_;
  std::mt19937_64 random_;
  std::uint64_t next_address_ = 0;
  Usage usage_;
  Faults faults_;
  std::map<const std::byte*, std::uint64_t> allocations_;
  std::map<const std::byte*, std::uint64_t> pins_;
  std::vector<std::jthread> stream_watchers_;
  std::vector<Delivery> waiting_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace headrace::test
