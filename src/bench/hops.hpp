// Each piece of hardware by itself, with no pipeline: the ceilings.
#pragma once

#include <span>

#include "run.hpp"
#include "staging_memory.hpp"
#include "store.hpp"

namespace headrace::bench {

/// The engine's slots have huge pages. With small ones, as most programs have, a request has far
/// more segments, which halves the rate of some virtual disks.
enum class Pages : std::uint8_t { huge, small };

/// Host memory that is touched, aligned and random.
class RandomMemory {
 public:
  explicit RandomMemory(std::uint64_t size, Pages pages = Pages::huge);
  std::span<std::byte> bytes() const { return memory_.bytes(); }

 private:
  StagingMemory memory_;
};

/// O_DIRECT, from one thread where there is io_uring. A write ends with a sync.
Measurement measure_disk(Store& file, std::span<std::byte> memory, const Workload& workload,
                         const Poll& poll);

/// pread, on a thread for each lane.
Measurement measure_page_cache(Store& file, std::span<std::byte> memory, const Workload& workload,
                               const Poll& poll);

/// Pinned host memory and as much on a device.
class Link {
 public:
  Link(Device& device, std::span<std::byte> host);

  /// Copies to the device for a read, and from it for a write.
  Measurement measure(Workload workload, const Poll& poll);
  /// It holds the host's bytes.
  const Region& device_memory() const { return memory_; }

 private:
  std::unique_ptr<Fence> copy(bool writes, std::uint64_t size);

  Device& device_;
  std::span<std::byte> host_;
  Region memory_;
  std::unique_ptr<Pin> pin_;
};

}  // namespace headrace::bench
