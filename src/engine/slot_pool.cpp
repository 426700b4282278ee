#include "engine/slot_pool.hpp"

#include "node/memory.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::engine {

SlotPool::SlotPool(unsigned count) : slots_(count) {
  for (std::size_t i = count; i-- > 0;) free_.push_back(&slots_[i]);
}

SlotPool::SlotPool(unsigned count, std::uint64_t slot_size,
                   const std::optional<node::NumaNode>& numa)
    : SlotPool(count) {
  memory_ = {count * slot_size, numa};
  const auto all = memory_.bytes();
  if (all.empty() && count > 0) {
    fail(ErrorKind::out_of_memory,
         "cannot reserve {} for staging: {}; lower the option 'pinned_budget'",
         format_bytes(count * slot_size), node::host_memory_limit());
  }
  for (std::size_t i = 0; i < count; ++i) slots_[i].bytes = all.subspan(i * slot_size, slot_size);
}

void SlotPool::forgo_pinning() {
  for (Slot& slot : slots_) std::call_once(slot.pin_tried, [] {});
}

void SlotPool::divide(unsigned slots, std::uint64_t subslot_size) {
  if (slots == 0) return;
  may_divide_ = slots;
  subslot_size_ = subslot_size;
  free_subslots_.reserve(slots * (slots_.front().bytes.size() / subslot_size));
}

bool SlotPool::owns(const Slot* slot) const {
  return !std::less()(slot, slots_.data()) && std::less()(slot, slots_.data() + slots_.size());
}

Lease SlotPool::lease() {
  Slot* slot = free_.back();
  free_.pop_back();
  peak_ = std::max(peak_, leased());
  return {slot, {}};
}

Lease SlotPool::lease_subslot() {
  if (free_subslots_.empty()) {
    --may_divide_;
    Slot* slot = lease().slot;
    for (std::size_t i = slot->bytes.size() / subslot_size_; i-- > 0;)
      free_subslots_.push_back({slot, slot->bytes.subspan(i * subslot_size_, subslot_size_)});
  }
  const Lease subslot = free_subslots_.back();
  free_subslots_.pop_back();
  ++subslot.slot->leased_subslots;
  return subslot;
}

void SlotPool::release(const Lease& lease) {
  if (!lease.subslot.empty()) {
    if (--lease.slot->leased_subslots > 0) return free_subslots_.push_back(lease);
    std::erase_if(free_subslots_, [&](const Lease& each) { return each.slot == lease.slot; });
    ++may_divide_;
  }
  free_.push_back(lease.slot);
}

}  // namespace headrace::engine
