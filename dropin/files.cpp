// Registering files, and the synchronous calls.
#include "files.hpp"

#include <span>
#include <utility>

#include "calls.hpp"
#include "process.hpp"

namespace headrace::dropin {
namespace {

ssize_t move(Direction direction, void* handle, void* base, size_t size, off_t offset, off_t skip) {
  Process& state = process();
  const auto file = state.files.find(handle);
  return file->move({direction, base, state.buffers.region(base, size, skip), offset});
}

ssize_t move_each(Direction direction, void* handle, const Buffer* buffers, size_t count,
                  off_t offset, unsigned flags) {
  expect(flags == 0 && (buffers != nullptr || count == 0));
  ssize_t total = 0;
  for (const auto& [base, size] : std::span(buffers, count)) {
    if (size == 0) continue;
    const ssize_t moved = move(direction, handle, base, size, offset + total, 0);
    total += moved;
    if (std::cmp_less(moved, size)) break;
  }
  return total;
}

}  // namespace

void* Files::add(int fd) {
  auto file = std::make_shared<FileHandle>(fd);
  const std::lock_guard lock(mutex_);
  expect(descriptors_.insert(fd).second, handle_already_registered);
  return by_handle_.emplace(file.get(), file).first->first;
}

void Files::remove(void* handle) {
  std::unique_lock lock(mutex_);
  const auto removed = by_handle_.extract(handle);
  if (removed) descriptors_.erase(removed.mapped()->fd());
  lock.unlock();
}

std::shared_ptr<const FileHandle> Files::find(void* handle) {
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

ssize_t cuFileRead(void* handle, void* base, size_t size, off_t offset, off_t skip) {
  return move(Direction::read, handle, base, size, offset, skip);
}

ssize_t cuFileWrite(void* handle, void* base, size_t size, off_t offset, off_t skip) {
  return move(Direction::write, handle, base, size, offset, skip);
}

ssize_t cuFileReadv(void* handle, const Buffer* buffers, size_t count, off_t offset,
                    unsigned flags) {
  return move_each(Direction::read, handle, buffers, count, offset, flags);
}

ssize_t cuFileWritev(void* handle, const Buffer* buffers, size_t count, off_t offset,
                     unsigned flags) {
  return move_each(Direction::write, handle, buffers, count, offset, flags);
}

}  // namespace headrace::dropin
