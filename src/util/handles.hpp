// Owners of descriptors and mappings.
#pragma once

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <utility>

#include "util/fork.hpp"

namespace headrace::inline util {

class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(before_close_, other.before_close_);
    return *this;
  }
  /// Preserves errno, so that a function can return after a failed call and leave errno to its
  /// caller.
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
    before_close_ = stop_keeping_from_children;
  }

 private:
  int fd_ = -1;
  void (*before_close_)(int) = nullptr;
};

/// Owns a memory mapping. If mmap fails, the object converts to false and errno says why.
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

inline bool is_same_file(const struct stat& status, int fd) {
  struct stat opened{};
  return ::fstat(fd, &opened) == 0 && status.st_dev == opened.st_dev &&
         status.st_ino == opened.st_ino;
}

inline bool is_same_file(int one, int other) {
  struct stat status{};
  return ::fstat(one, &status) == 0 && is_same_file(status, other);
}

/// Whether the path now leads to the file that is open.
inline bool still_names(const std::filesystem::path& path, int fd) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && is_same_file(status, fd);
}

}  // namespace headrace::inline util
