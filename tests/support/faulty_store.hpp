#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "storage/cufile/cufile_engine.hpp"
#include "storage/store.hpp"

namespace headrace::test {

/// The faults to inject into a file's store, and the answers to fake. Any thread may call the
/// hooks.
struct StoreFaults {
  /// Uncached reads and writes come back short, or interrupted, most of the time.
  bool short_reads = false;
  /// Where not 0, every uncached read or write ends with this errno, as the kernel would report it.
  int uncached_errno = 0;
  /// Runs before each read; what it throws fails that read. An uncached one waits on a thread of
  /// its own, as it would in a drive.
  std::function<void(const storage::StoreTraits& file, Extent extent, bool cached)> before_read;
  /// The same before each write through the page cache.
  std::function<void(const storage::StoreTraits& file, Extent extent)> before_write;
  std::function<void(Extent)> before_fill;
  std::function<bool(Extent)> is_cached;
  std::function<std::uint64_t(const std::filesystem::path&)> drive;
};

/// The real file store, with faults injected above and below it. `faults` must outlive it.
std::unique_ptr<storage::Store> open_faulty_store(
    const std::filesystem::path& path, const StoreFaults& faults, storage::Opening opening,
    const std::shared_ptr<storage::cufile::CuFileEngine>& cufile);

}  // namespace headrace::test
