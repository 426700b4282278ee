#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "device/device.hpp"
#include "device/staging_memory.hpp"
#include "headrace/report.hpp"

namespace headrace::engine {

/// One staging buffer. Only the holder of a lease may touch its bytes.
struct Slot {
  std::span<std::byte> bytes;
  Region memory;  ///< Owns `bytes`, for a slot on the device.
  std::once_flag pin_tried;
  std::unique_ptr<device::Pin> pin;
  std::optional<Reason> pin_refusal;
  unsigned leased_subslots = 0;  ///< Only its pool uses this.
};

/// The use of a whole slot, or of one subslot of it.
struct Lease {
  Slot* slot = nullptr;
  std::span<std::byte> subslot;  ///< Empty if the whole slot is leased.

  std::span<std::byte> bytes() const { return subslot.empty() ? slot->bytes : subslot; }
};

/// A fixed number of slots. A slot takes no memory until it is first filled, and is pinned only
/// then, so that pinning overlaps the first reads. Not thread-safe.
class SlotPool {
 public:
  /// Slots in host memory.
  SlotPool(unsigned count, std::uint64_t slot_size, const std::optional<node::NumaNode>& numa);
  /// Slots on a device. The first holder of each allocates its memory.
  explicit SlotPool(unsigned count);

  /// Keeps all of the pool's slots from being pinned.
  void forgo_pinning();
  /// Lets up to `slots` slots at once be divided into subslots. A slot becomes whole again when all
  /// of its subslots are back.
  void divide(unsigned slots, std::uint64_t subslot_size);

  bool has_free() const { return !free_.empty(); }
  bool has_free_subslot() const {
    return !free_subslots_.empty() || (may_divide_ > 0 && has_free());
  }
  bool owns(const Slot* slot) const;
  /// These require `has_free` or `has_free_subslot`. They return the most recently freed, so that a
  /// light load touches little memory.
  Lease lease();
  Lease lease_subslot();
  void release(const Lease& lease);

  std::size_t leased() const { return slots_.size() - free_.size(); }
  std::size_t peak() const { return peak_; }

 private:
  device::StagingMemory memory_;
  std::vector<Slot> slots_;
  std::vector<Slot*> free_;
  std::vector<Lease> free_subslots_;
  std::uint64_t subslot_size_ = 0;
  unsigned may_divide_ = 0;
  std::size_t peak_ = 0;
};

}  // namespace headrace::engine
