// Whole reads and writes of the files that hold downloads. Each returns 0, or the errno of its
// failure.
#pragma once

#include <cstdint>
#include <span>

#include "handles.hpp"

namespace headrace {

inline int read_all(const Descriptor& file, std::uint64_t offset, std::span<std::byte> out) {
  while (!out.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(::pread(file.get(), out.data(), out.size(), static_cast<off_t>(offset)));
    if (count <= 0) return count < 0 ? errno : EIO;
    offset += static_cast<std::uint64_t>(count);
    out = out.subspan(static_cast<std::size_t>(count));
  }
  return 0;
}

inline int write_all(const Descriptor& file, std::uint64_t offset,
                     std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        ::pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)));
    if (count <= 0) return count < 0 ? errno : ENOSPC;
    offset += static_cast<std::uint64_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
  return 0;
}

}  // namespace headrace
