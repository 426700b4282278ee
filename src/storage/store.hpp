// Store: one open file or object.
//
// Every store has a size, a version, reads or writes, and sync. The rest are optional capabilities,
// each reached by a method that returns null where the store lacks it:
//   PageCache    the bytes are on a drive, behind the kernel's page cache
//   DirectStore  DMA between the drive and GPU memory
//   RemoteStore  the bytes are on a server
// A store with none of them is plain memory, and has only the route `cached`.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/device.hpp"
#include "util/cancel.hpp"
#include "util/extent.hpp"
#include "util/handles.hpp"
#include "util/reason.hpp"

namespace headrace::storage {

enum class Opening : std::uint8_t {
  immutable,  ///< To read a file that must not change meanwhile.
  read,       ///< To read a file that may change.
  update,     ///< To read and write an existing file. Only local files allow it.
  create,     ///< To read and write a new or truncated file. Only local files allow it.
  /// To write a new file. The first `reserve` gives an object its size, each byte must be written
  /// exactly once, and the object appears whole at `sync`. A forked child does not keep it open.
  write_once,
};

/// A writer can put a local file's old mtime back, as 'cp -p' does, but not its ctime. That also
/// moves with the file's links, mode and owner, so it shows a write only if those are the same.
struct FileStatus {
  std::int64_t changed = 0;  ///< The ctime in nanoseconds, or 0 where it is not relied on.
  std::array<std::uint64_t, 4> attributes{};

  bool shows_write_since(const FileStatus& earlier) const {
    return changed != earlier.changed && attributes == earlier.attributes;
  }
};

/// The error for a file whose status `shows_write_since` it was first opened.
Error hidden_write_error(const std::string& name);

struct StoreTraits {
  std::string name;                ///< The redacted location.
  std::uint64_t size = 0;          ///< When the store was opened.
  std::uint64_t drive = 0;         ///< Stores with the same drive share a queue.
  std::uint64_t alignment = 4096;  ///< Of the offset and the length of an Access.
  bool in_memory = false;          ///< There is no drive behind the page cache, as on tmpfs.
  std::string version;             ///< Changes with the content, as far as that can be told.
  std::string origin;              ///< Location::origin of a remote store, and otherwise empty.
  int descriptor = -1;             ///< Of a local file that stays open as long as the store.
  /// A mapping may miss later writes: overlayfs copies a file when it is first opened for writing,
  /// and a descriptor from before then goes on mapping the original.
  bool maps_stale_copy = false;
  FileStatus status;  ///< When the store was opened.
};

class SecondRead;

/// One aligned read or write that bypasses the page cache, to a drive or to a server.
struct Access {
  Direction direction = Direction::read;
  std::uint64_t offset = 0;
  std::span<std::byte> bytes;
  /// How many of `bytes` must be transferred. The rest of a read may lie past the end of the file.
  std::uint64_t needed = 0;
  /// For a remote store. Once it is cancelled, the access soon ends with an error.
  CancelToken cancel;
  /// For a remote store: download the bytes even if the node's cache has them.
  bool from_server = false;
};

/// Called once, from any thread, with the error or else with the route that the bytes took. The
/// error may be a RouteUnavailable.
using Completion = std::function<void(std::exception_ptr, Route)>;

/// The capability of a store whose `read` and `write` go through the page cache, and whose `start`
/// bypasses it with O_DIRECT. Thread-safe.
class PageCache {
 public:
  virtual ~PageCache() = default;

  /// Estimates whether the extent is in the page cache.
  virtual bool is_cached(Extent extent) = 0;
  /// Advises that the extent is about to be read, and that the whole file may be cached.
  virtual void fill(Extent /*extent*/) {}
  /// Maps a page-aligned extent, or throws RouteUnavailable. Touching the mapping can raise SIGBUS.
  virtual Mapping map(Extent extent);

  /// Why the page cache cannot be bypassed, as far as that is known yet.
  virtual std::optional<Reason> bypass_refusal() = 0;
  /// Like Store::start, but on this thread and to completion.
  virtual void bypass(const Access& access) = 0;
};

/// The capability of DMA between a store and GPU memory. Thread-safe.
class DirectStore {
 public:
  virtual ~DirectStore() = default;

  /// Tries DMA with scratch memory, and returns why it does not work. Unless `required`, an earlier
  /// trial of another file on the same mount counts.
  virtual std::optional<Reason> prove(device::Device& device, Direction direction,
                                      bool required) = 0;
  /// Starts an access whose bytes are on the device. If it throws, `done` is not called.
  virtual void start(device::Device& device, const Access& access, Completion done) = 0;
  /// Registers device memory for DMA with every store. Null if that is refused.
  virtual std::unique_ptr<device::Pin> register_memory(device::Device& device,
                                                       std::span<std::byte> memory) = 0;
  virtual bool is_registered(std::span<const std::byte> memory) = 0;
};

/// The capability of a store whose `read`, `write` and `start` go to a server. Thread-safe.
class RemoteStore {
 public:
  struct CacheKey {
    /// Tells the object from all others, however its URL was signed. It may contain a secret.
    std::string identity;
    /// The version may survive a change that keeps the object's date and size.
    bool has_weak_version = false;
  };

  virtual ~RemoteStore() = default;

  /// Stores with the same server share a queue. The number is never that of a drive.
  virtual std::uint64_t server() const = 0;
  /// How many chunks are worth having in flight to that server now. It never blocks.
  virtual unsigned depth() const = 0;
  /// Whether Store::local has this extent.
  virtual bool is_local(Extent /*extent*/) { return false; }

  /// Unset if the node's cache must not keep the object, as when equal versions may differ.
  virtual std::optional<CacheKey> cache_key() const { return std::nullopt; }
  /// The object's first bytes, as far as they have been downloaded.
  virtual std::string known_prefix() const { return {}; }

  /// If set, no read may reach the user until this has confirmed it.
  virtual SecondRead* version_record() { return nullptr; }
  /// Makes the store's reads be of one version with those of the other stores that join `shared`.
  /// Call it at most once, while nothing reads the store.
  virtual void join(const std::shared_ptr<SecondRead>& /*shared*/) {}
  /// Throws if the object's first bytes show a change that its validator may have hidden.
  virtual void check_prefix() {}
};

/// Thread-safe. A call transfers all that was asked for, or fails.
class Store {
 public:
  virtual ~Store() = default;

  virtual const StoreTraits& traits() const = 0;
  virtual std::uint64_t current_size() { return traits().size; }

  /// Blocking, with any alignment. A remote store reads this way only for headers and the like.
  /// The defaults throw, for a store that is only written or only read.
  virtual void read(std::uint64_t offset, std::span<std::byte> out);
  virtual void write(std::uint64_t offset, std::span<const std::byte> bytes);
  /// Starts an access to aligned host memory. If it throws, `done` is not called. The default calls
  /// `read` or `write` on this thread.
  virtual void start(const Access& access, Completion done);

  /// Allocates an extent ahead of its writes, so that those can run in parallel.
  virtual void reserve(Extent /*extent*/) {}
  /// Releases what was reserved from `size` on. No write may be in flight or pass `size` later.
  virtual void shorten(std::uint64_t /*size*/) {}
  /// Makes all that was written durable.
  virtual void sync() {}

  /// Throws if a file opened as immutable has changed. A remote store checks each reply instead.
  virtual void check_unchanged() {}
  /// What the node has refused this store so far, and what the store does instead.
  virtual std::vector<Reason> fallbacks() { return {}; }

  virtual PageCache* page_cache() { return nullptr; }
  virtual DirectStore* direct() { return nullptr; }
  virtual RemoteStore* remote() { return nullptr; }
  /// Why DMA is not worth trying, as far as that is known at no cost. If this is null, `direct()`
  /// is not. The default is the reason of a remote store.
  virtual SharedReason dma_refusal(Direction direction);

  /// The store that serves the routes `cached`, `mapped` and `staged`. That is this store, or for
  /// a remote one the node's copy, which throws RouteUnavailable if it turns out to be damaged.
  /// Null if the node has no copy.
  virtual Store* local() { return remote() == nullptr ? this : nullptr; }
  /// `*local()`. Throws RouteUnavailable if that is null.
  Store& require_local();
  /// Why the route `staged`, which is `local()->start`, cannot work, as far as that is known yet.
  std::optional<Reason> uncached_refusal();
  /// RemoteStore::version_record, or null for a local store.
  SecondRead* second_read() { return remote() != nullptr ? remote()->version_record() : nullptr; }
  /// RemoteStore::join, for a remote store and a `shared` that is set. Otherwise it does nothing.
  void share_version(const std::shared_ptr<SecondRead>& shared);
};

}  // namespace headrace::storage
