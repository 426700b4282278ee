#include "slot_pool.hpp"

#include "arithmetic.hpp"
#include "fail.hpp"
#include "headrace/detail/memory.hpp"

namespace headrace {

SlotPool::SlotPool(unsigned count) : slots_(count) {
  for (std::size_t i = count; i-- > 0;) free_.push_back(&slots_[i]);
}

SlotPool::SlotPool(unsigned count, std::uint64_t slot_size, const std::optional<NumaNode>& numa)
    : SlotPool(count) {
  memory_ = {count * slot_size, numa};
  const auto all = memory_.bytes();
  if (all.empty() && count > 0) {
    fail(ErrorKind::out_of_memory,
         "cannot reserve {} for staging: {}; lower the option 'pinned_budget'",
         format_bytes(count * slot_size), detail::host_memory_limit());
  }
  for (std::size_t i = 0; i < count; ++i) slots_[i].bytes = all.subspan(i * slot_size, slot_size);
}

void SlotPool::forgo_pinning() {
  for (Slot& slot : slots_) std::call_once(slot.pin_tried, [] {});
}

void SlotPool::divide(unsigned slots, std::uint64_t part_size) {
  if (slots == 0) return;
  may_divide_ = slots;
  part_size_ = part_size;
  free_parts_.reserve(slots * (slots_.front().bytes.size() / part_size));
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

Lease SlotPool::lease_part() {
  if (free_parts_.empty()) {
    --may_divide_;
    Slot* slot = lease().slot;
    for (std::size_t i = slot->bytes.size() / part_size_; i-- > 0;)
      free_parts_.push_back({slot, slot->bytes.subspan(i * part_size_, part_size_)});
  }
  const Lease part = free_parts_.back();
  free_parts_.pop_back();
  ++part.slot->leased_parts;
  return part;
}

void SlotPool::release(const Lease& lease) {
  if (!lease.part.empty()) {
    if (--lease.slot->leased_parts > 0) return free_parts_.push_back(lease);
    std::erase_if(free_parts_, [&](const Lease& each) { return each.slot == lease.slot; });
    ++may_divide_;
  }
  free_.push_back(lease.slot);
}

Region allocate_for_dma(Device& device, std::uint64_t bytes) {
  constexpr std::uint64_t gpu_page = 64 * KiB;
  // Large allocations are aligned as a rule, and asking for more would waste a whole 2 MiB.
  for (const std::uint64_t spare : {std::uint64_t{0}, gpu_page}) {
    const Region region = device.allocate(bytes + spare);
    const auto address = reinterpret_cast<std::uintptr_t>(region.data);
    const std::uint64_t skip = align_up(address, gpu_page) - address;
    if (skip <= spare) return region.subrange(skip, bytes);
  }
  throw std::bad_alloc();
}

}  // namespace headrace
