#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

#include "device.hpp"
#include "staging_memory.hpp"

namespace headrace {

/// Memory that holds a part of a snapshot.
struct Slab {
  std::span<std::byte> bytes;
  DeviceId serves;  ///< The device that it lies on, or is pinned for.
  Region on_device;
  StagingMemory on_host;
  std::unique_ptr<Pin> pin;
};

/// Slabs of one size within a budget. They are made when first needed and kept. Thread-safe.
class SlabPool {
 public:
  enum class Place : std::uint8_t { host, device };

  SlabPool(Place place, std::uint64_t budget);

  Place place() const { return place_; }
  std::uint64_t slab_size() const { return slab_size_; }
  /// How many more could be leased.
  std::uint64_t spare() const;
  /// A slab that the device can copy into, until the last owner lets go. That must be before the
  /// pool ends. Null if the budget is spent; a Refusal if the node has no such memory.
  std::shared_ptr<const Slab> lease(Device& device);
  /// Frees the slabs that are not leased.
  void trim();

 private:
  Slab make(Device& device) const;

  const Place place_;
  const std::uint64_t slab_size_;
  const std::uint64_t most_;
  mutable std::mutex mutex_;
  std::list<Slab> free_;
  std::list<Slab> leased_;
};

}  // namespace headrace
