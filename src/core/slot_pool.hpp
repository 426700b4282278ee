#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device.hpp"
#include "handles.hpp"

namespace headrace {

/// Staging memory. Only the holder of its lease may touch it.
struct Slot {
  std::span<std::byte> bytes;
  std::unique_ptr<Pin> pin;
  bool pin_tried = false;
  std::optional<Reason> pin_refusal;
};

/// A fixed number of slots. One costs nothing until it is first filled, and is pinned only then,
/// so that pinning overlaps the first reads. Not thread-safe.
class SlotPool {
 public:
  SlotPool(unsigned count, std::uint64_t slot_size, const std::optional<NumaNode>& numa);

  bool has_free() const { return !free_.empty(); }
  /// The slot freed last, so that a light load keeps to a few.
  Slot* lease();
  void release(Slot* slot) { free_.push_back(slot); }

 private:
  Mapping memory_;
  std::vector<Slot> slots_;
  std::vector<Slot*> free_;
};

}  // namespace headrace
