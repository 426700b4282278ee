#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <span>

#include "handles.hpp"

namespace headrace {

/// A second way to read a file on tmpfs, for when many threads read it at once.
///
/// The first pread of each small page moves it between the kernel's LRU lists, under one lock that
/// a few threads saturate. A copy from a sequential mapping leaves the lists alone, but costs more
/// than a pread that meets no other. Thread-safe.
class TmpfsView {
 public:
  TmpfsView() = default;
  TmpfsView(int fd, const struct stat& facts);

  /// False if the caller has to use pread, which will name any fault.
  bool copy(std::uint64_t offset, std::span<std::byte> out) const;

 private:
  Mapping whole_;
};

}  // namespace headrace
