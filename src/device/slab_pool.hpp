#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

#include "device/device.hpp"
#include "device/staging_memory.hpp"

namespace headrace::device {

/// One fixed-size buffer of a save's snapshot.
struct Slab {
  std::span<std::byte> bytes;
  DeviceId serves;  ///< The device that the slab lies on, or is pinned for.
  Region on_device;
  StagingMemory on_host;
  std::unique_ptr<Pin> pin;
};

/// Slabs of one size within a budget. They are allocated when first needed, and then kept.
/// Thread-safe.
class SlabPool {
 public:
  enum class Place : std::uint8_t { host, device };

  SlabPool(Place place, std::uint64_t budget);

  Place place() const { return place_; }
  std::uint64_t slab_size() const { return slab_size_; }
  /// How many more slabs could be leased.
  std::uint64_t spare() const;
  /// Leases a slab that the device can copy into. The lease ends with its last owner, which must be
  /// before the pool ends. Null if the budget is spent. Throws RouteUnavailable if the memory
  /// cannot be allocated or pinned.
  std::shared_ptr<const Slab> lease(Device& device);
  /// Allocates slabs for the device until they could hold this many bytes, or the budget is spent.
  /// It does not hold up `lease`, and can be cancelled. Throws as `lease` does.
  void reserve(Device& device, std::uint64_t bytes);
  /// Frees the slabs that are not leased.
  void trim();

 private:
  Slab make(Device& device) const;

  const Place place_;
  const std::uint64_t slab_size_;
  const std::uint64_t max_slabs_;
  std::mutex reserve_mutex_;
  mutable std::mutex mutex_;
  std::list<Slab> free_;
  std::list<Slab> leased_;
};

}  // namespace headrace::device
