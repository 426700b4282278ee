#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "device.hpp"
#include "headrace/report.hpp"
#include "staging_memory.hpp"

namespace headrace {

/// Staging memory. Only the holder of a lease may touch its bytes.
struct Slot {
  std::span<std::byte> bytes;
  Region memory;  ///< Of a slot on the device.
  std::once_flag pin_tried;
  std::unique_ptr<Pin> pin;
  std::optional<Reason> pin_refusal;
  unsigned leased_parts = 0;  ///< Only its pool uses this.
};

/// A slot, or a part of one.
struct Lease {
  Slot* slot = nullptr;
  std::span<std::byte> part;  ///< Empty for all of it.

  std::span<std::byte> bytes() const { return part.empty() ? slot->bytes : part; }
};

/// A fixed number of slots. One costs nothing until it is first filled, and is pinned only then,
/// so that pinning overlaps the first reads. Not thread-safe.
class SlotPool {
 public:
  /// In host memory.
  SlotPool(unsigned count, std::uint64_t slot_size, const std::optional<NumaNode>& numa);
  /// With no bytes. The first holder of each gives it memory on the device.
  explicit SlotPool(unsigned count);

  /// Keeps all of its slots from being pinned.
  void forgo_pinning();
  /// Lets so many slots at once be leased in parts. A slot is whole again when they are all back.
  void divide(unsigned slots, std::uint64_t part_size);

  bool has_free() const { return !free_.empty(); }
  bool has_free_part() const { return !free_parts_.empty() || (may_divide_ > 0 && has_free()); }
  bool owns(const Slot* slot) const;
  /// These give the one freed last, so that a light load keeps to a few.
  Lease lease();
  Lease lease_part();
  void release(const Lease& lease);

  std::size_t leased() const { return slots_.size() - free_.size(); }
  std::size_t peak() const { return peak_; }

 private:
  StagingMemory memory_;
  std::vector<Slot> slots_;
  std::vector<Slot*> free_;
  std::vector<Lease> free_parts_;
  std::uint64_t part_size_ = 0;
  unsigned may_divide_ = 0;
  std::size_t peak_ = 0;
};

/// Device memory that starts on a boundary of the GPU's 64 KiB pages.
Region allocate_for_dma(Device& device, std::uint64_t bytes);

}  // namespace headrace
