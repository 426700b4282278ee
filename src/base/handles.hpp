// Owners of descriptors and mappings.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "unforked.hpp"

namespace headrace {

class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(before_close_, other.before_close_);
    return *this;
  }
  /// Keeps errno, so that a function may return after a failed call.
  ~Descriptor() {
    const int saved = errno;
    if (before_close_ != nullptr) before_close_(fd_);
    if (fd_ >= 0) ::close(fd_);
    errno = saved;
  }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  void keep_from_children() {
    headrace::keep_from_children(fd_);
    before_close_ = forget_unforked;
  }

 private:
  int fd_ = -1;
  void (*before_close_)(int) = nullptr;
};

/// A memory mapping. One that could not be made is false, and errno says why.
class Mapping {
 public:
  Mapping() = default;
  Mapping(std::uint64_t size, int protection, int flags, int fd = -1, std::uint64_t offset = 0) {
    void* start = ::mmap(nullptr, size, protection, flags, fd, static_cast<off_t>(offset));
    if (start != MAP_FAILED) bytes_ = {static_cast<std::byte*>(start), size};
  }
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping() {
    if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
  }

  std::span<std::byte> bytes() const { return bytes_; }
  explicit operator bool() const { return !bytes_.empty(); }

 private:
  std::span<std::byte> bytes_;
};

inline std::uint64_t page_size() { return static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE)); }

}  // namespace headrace
