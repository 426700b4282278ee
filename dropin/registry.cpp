// Registration of buffers and files, and cuFile's synchronous reads and writes.
#include "registry.hpp"

#include <span>
#include <utility>

#include "calls.hpp"
#include "process.hpp"

namespace headrace::dropin {

void BufferRegistry::add(const void* base, size_t size) {
  expect(base != nullptr && size > 0);
  const std::lock_guard lock(mutex_);
  expect(entries_.emplace(base, Entry{size}).second, memory_already_registered);
}

void BufferRegistry::remove(const void* base) {
  expect(base != nullptr);
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.extract(base);
  expect(!entry.empty(), memory_not_registered);
  if (entry.mapped().is_shared) process().nvidia()->cuFileBufDeregister(base);
}

void BufferRegistry::share(const void* base) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(base);
  if (found == entries_.end() || std::exchange(found->second.is_shared, true)) return;
  // If registration fails, NVIDIA's library serves the buffer through its bounce buffers.
  process().nvidia()->cuFileBufRegister(base, found->second.size, 0);
}

bool BufferRegistry::is_in_bounds(const void* base, size_t size, off_t buffer_offset) {
  if (buffer_offset < 0) return false;
  const std::shared_lock lock(mutex_);
  const auto found = entries_.find(base);
  return found == entries_.end() ||
         (size <= found->second.size &&
          static_cast<size_t>(buffer_offset) <= found->second.size - size);
}

Region BufferRegistry::region(void* base, size_t size, off_t buffer_offset) {
  expect(base != nullptr && buffer_offset >= 0);
  expect(is_in_bounds(base, size, buffer_offset), beyond_mapped_size);
  return {static_cast<std::byte*>(base) + buffer_offset, size, DeviceId::of(base)};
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

namespace {

ssize_t transfer(Direction direction, void* handle, void* base, size_t size, off_t offset,
                 off_t buffer_offset) {
  Process& state = process();
  const auto file = state.files.find(handle);
  return file->transfer({direction, base, state.buffers.region(base, size, buffer_offset), offset});
}

ssize_t transfer_vectored(Direction direction, void* handle, const Buffer* buffers, size_t count,
                          off_t offset, unsigned flags) {
  expect(flags == 0 && (buffers != nullptr || count == 0));
  ssize_t total = 0;
  for (const auto& [base, size] : std::span(buffers, count)) {
    if (size == 0) continue;
    const ssize_t moved = transfer(direction, handle, base, size, offset + total, 0);
    total += moved;
    if (std::cmp_less(moved, size)) break;
  }
  return total;
}

}  // namespace

void* FileRegistry::add(int fd) {
  auto file = std::make_shared<FileHandle>(fd);
  const std::lock_guard lock(mutex_);
  expect(descriptors_.insert(fd).second, handle_already_registered);
  return by_handle_.emplace(file.get(), file).first->first;
}

void FileRegistry::remove(void* handle) {
  std::unique_lock lock(mutex_);
  const auto removed = by_handle_.extract(handle);
  if (removed) descriptors_.erase(removed.mapped()->fd());
  lock.unlock();
}

std::shared_ptr<const FileHandle> FileRegistry::find(void* handle) {
  expect(handle != nullptr);
  const std::shared_lock lock(mutex_);
  const auto found = by_handle_.find(handle);
  expect(found != by_handle_.end(), handle_not_registered);
  return found->second;
}

Status cuFileHandleRegister(void** handle, Description* file) {
  expect(handle != nullptr && file != nullptr);
  process().check_compat_mode();
  expect(file->type == Description::of_descriptor, io_not_supported);
  *handle = process().files.add(file->handle.fd);
  process().is_open = true;
  process().statistics.count(&Level1::handles_registered);
  return {};
}

void cuFileHandleDeregister(void* handle) {
  process().files.remove(handle);
  process().statistics.count(&Level1::handles_released);
}

ssize_t cuFileRead(void* handle, void* base, size_t size, off_t offset, off_t buffer_offset) {
  return transfer(Direction::read, handle, base, size, offset, buffer_offset);
}

ssize_t cuFileWrite(void* handle, void* base, size_t size, off_t offset, off_t buffer_offset) {
  return transfer(Direction::write, handle, base, size, offset, buffer_offset);
}

ssize_t cuFileReadv(void* handle, const Buffer* buffers, size_t count, off_t offset,
                    unsigned flags) {
  return transfer_vectored(Direction::read, handle, buffers, count, offset, flags);
}

ssize_t cuFileWritev(void* handle, const Buffer* buffers, size_t count, off_t offset,
                     unsigned flags) {
  return transfer_vectored(Direction::write, handle, buffers, count, offset, flags);
}

}  // namespace headrace::dropin
