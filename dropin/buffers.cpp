#include "buffers.hpp"

#include "calls.hpp"
#include "process.hpp"

namespace headrace::dropin {

void Buffers::add(const void* base, size_t size) {
  expect(base != nullptr && size > 0);
  const std::lock_guard lock(mutex_);
  expect(entries_.emplace(base, Entry{size}).second, memory_already_registered);
}

void Buffers::remove(const void* base) {
  expect(base != nullptr);
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.extract(base);
  expect(!entry.empty(), memory_not_registered);
  if (entry.mapped().is_shared) process().nvidia()->cuFileBufDeregister(base);
}

void Buffers::share(const void* base) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(base);
  if (found == entries_.end() || std::exchange(found->second.is_shared, true)) return;
  // If it refuses, it serves the buffer through its own.
  process().nvidia()->cuFileBufRegister(base, found->second.size, 0);
}

bool Buffers::holds(const void* base, size_t size, off_t skip) {
  if (skip < 0) return false;
  const std::shared_lock lock(mutex_);
  const auto found = entries_.find(base);
  return found == entries_.end() ||
         (size <= found->second.size && static_cast<size_t>(skip) <= found->second.size - size);
}

Region Buffers::region(void* base, size_t size, off_t skip) {
  expect(base != nullptr && skip >= 0);
  expect(holds(base, size, skip), beyond_mapped_size);
  return {static_cast<std::byte*>(base) + skip, size, DeviceId::of(base)};
}

Status cuFileBufRegister(const void* base, size_t size, int /*flags*/) {
  process().buffers.add(base, size);
  process().statistics.count(&Level1::buffers_registered);
  return {};
}

Status cuFileBufDeregister(const void* base) {
  process().buffers.remove(base);
  process().statistics.count(&Level1::buffers_released);
  return {};
}

}  // namespace headrace::dropin
