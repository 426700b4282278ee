#include "device/slab_pool.hpp"

#include <algorithm>
#include <bit>

#include "util/arithmetic.hpp"
#include "util/cancel.hpp"
#include "util/reason.hpp"

namespace headrace::device {
namespace {

constexpr std::size_t reserving_threads = 8;

// A huge slab might not be pinned, and small slabs waste less of a small budget.
std::uint64_t slab_size_for(std::uint64_t budget) {
  return std::clamp(std::bit_floor(budget / 16), 64 * KiB, 64 * MiB);
}

}  // namespace

SlabPool::SlabPool(Place place, std::uint64_t budget)
    : place_(place), slab_size_(slab_size_for(budget)), max_slabs_(budget / slab_size_) {}

std::uint64_t SlabPool::spare() const {
  const std::lock_guard lock(mutex_);
  return max_slabs_ - leased_.size();
}

void SlabPool::trim() {
  const std::lock_guard lock(mutex_);
  free_.clear();
}

Slab SlabPool::make(Device& device) const {
  Slab slab{.serves = device.traits().id};
  if (place_ == Place::device) {
    try {
      slab.on_device = device.allocate(slab_size_);
    } catch (const std::bad_alloc&) {
      throw RouteUnavailable({"no_gpu_snapshot",
                              "The GPU has less room than snapshot_gpu_budget grants.",
                              "Free some GPU memory, or lower that option."});
    }
    slab.bytes = {slab.on_device.data, slab_size_};
    return slab;
  }
  slab.on_host = {slab_size_, device.traits().numa};
  slab.bytes = slab.on_host.bytes();
  if (slab.bytes.empty()) {
    throw RouteUnavailable({"no_host_snapshot",
                            "The host has less room than snapshot_host_budget grants.",
                            "Lower that option."});
  }
  // Pinning holds a lock that stalls the CUDA calls of other threads, so page faults come first.
  if (!slab.serves.is_host()) {
    for (std::size_t at = 0; at < slab.bytes.size(); at += 4 * KiB) slab.bytes[at] = {};
  }
  slab.pin = device.pin({slab.bytes});
  return slab;
}

void SlabPool::reserve(Device& device, std::uint64_t bytes) {
  const auto count = [&](const std::list<Slab>& slabs) {
    return static_cast<std::uint64_t>(std::ranges::count(slabs, device.traits().id, &Slab::serves));
  };
  const std::lock_guard one_at_a_time(reserve_mutex_);
  const auto missing = [&] {
    const std::uint64_t wanted = align_up(bytes, slab_size_) / slab_size_;
    return std::min(wanted - std::min(wanted, count(free_) + count(leased_)),
                    max_slabs_ - free_.size() - leased_.size());
  };
  // Page faults take most of the time, so several threads make slabs.
  std::uint64_t begun = 0;
  parallel_for(reserving_threads, [&](std::size_t) {
    for (std::unique_lock lock(mutex_); begun < missing(); --begun) {
      ++begun;
      lock.unlock();
      check_cancelled();
      Slab slab = make(device);
      lock.lock();
      if (free_.size() + leased_.size() < max_slabs_) free_.push_back(std::move(slab));
    }
  });
}

std::shared_ptr<const Slab> SlabPool::lease(Device& device) {
  std::unique_lock lock(mutex_);
  if (leased_.size() == max_slabs_) return nullptr;
  auto slab = std::ranges::find(free_, device.traits().id, &Slab::serves);
  if (slab == free_.end()) {
    if (free_.size() + leased_.size() == max_slabs_) free_.pop_back();  // it serves another device
    slab = free_.insert(free_.end(), make(device));
  }
  leased_.splice(leased_.end(), free_, slab);
  lock.unlock();
  return {&*slab, [this, slab](const Slab*) {
            const std::lock_guard returning(mutex_);
            free_.splice(free_.begin(), leased_, slab);
          }};
}

}  // namespace headrace::device
