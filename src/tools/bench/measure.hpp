// Measures one Workload: on a hop without the engine, which gives a ceiling, or on a route through
// the engine.
#pragma once

#include <filesystem>
#include <span>

#include "device/staging_memory.hpp"
#include "headrace/file.hpp"
#include "storage/store.hpp"
#include "tools/bench/workload_run.hpp"

namespace headrace::tools::bench {

/// The engine's slots use huge pages. With small pages, which most programs have, a request has far
/// more segments, and that halves the rate of some virtual disks.
enum class PageSize : std::uint8_t { huge, small };

/// Aligned host memory, filled with random bytes so that every page is present.
class RandomMemory {
 public:
  explicit RandomMemory(std::uint64_t size, PageSize pages = PageSize::huge);
  std::span<std::byte> bytes() const { return memory_.bytes(); }

 private:
  device::StagingMemory memory_;
};

/// Measures the drive with O_DIRECT, from one thread if there is io_uring. Writes end with a sync.
Measurement measure_disk(storage::Store& file, std::span<std::byte> memory,
                         const Workload& workload);

/// Measures the page cache with pread, on one thread for each worker.
Measurement measure_page_cache(storage::Store& file, std::span<std::byte> memory,
                               const Workload& workload);

/// Measures the link to a device, by copies between `host`, which it pins, and device memory.
class DeviceLink {
 public:
  DeviceLink(device::Device& device, std::span<std::byte> host);

  /// Copies to the device for a read, and from it for a write.
  Measurement measure(Workload workload);
  /// The device memory, which starts as a copy of `host`.
  const Region& device_memory() const { return memory_; }

 private:
  std::unique_ptr<device::Fence> copy(bool writes, std::uint64_t size);

  device::Device& device_;
  std::span<std::byte> host_;
  Region memory_;
  std::unique_ptr<device::Pin> pin_;
};

/// The bytes that a scratch file may take in `folder`, leaving some free space for others.
std::uint64_t scratch_space_in(const std::filesystem::path& folder);
/// Throws if `bytes` exceeds `scratch_space_in(folder)`.
void check_scratch_space(const std::filesystem::path& folder, std::uint64_t bytes);

/// Measures a route through the engine, on one thread for each worker. Writes end with a sync.
Measurement measure_route(const File& file, Route route, const Region& memory,
                          const Workload& workload);

/// Tries one transfer, and returns the reason if the route is unavailable for `file`. A trial write
/// overwrites the start of the file.
std::optional<std::string> why_route_unavailable(const File& file, Route route, bool writes,
                                                 const Region& memory);

}  // namespace headrace::tools::bench
