#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device.hpp"
#include "headrace/report.hpp"
#include "staging_memory.hpp"

namespace headrace {

/// Staging memory. Only the holder of its lease may touch it.
struct Slot {
  std::span<std::byte> bytes;
  Region memory;  ///< Of a slot on the device.
  std::unique_ptr<Pin> pin;
  bool pin_tried = false;
  std::optional<Reason> pin_refusal;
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

  bool has_free() const { return !free_.empty(); }
  bool owns(const Slot* slot) const;
  /// The slot freed last, so that a light load keeps to a few.
  Slot* lease();
  void release(Slot* slot) { free_.push_back(slot); }

  std::size_t leased() const { return slots_.size() - free_.size(); }
  std::size_t peak() const { return peak_; }

 private:
  StagingMemory memory_;
  std::vector<Slot> slots_;
  std::vector<Slot*> free_;
  std::size_t peak_ = 0;
};

/// Device memory that starts on a boundary of the GPU's 64 KiB pages.
Region allocate_for_dma(Device& device, std::uint64_t bytes);

}  // namespace headrace
