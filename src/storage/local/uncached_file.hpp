#pragma once

#include <sys/stat.h>

#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>

#include "storage/local/io_queue.hpp"
#include "storage/store.hpp"

namespace headrace::storage::local {

/// A file's second descriptor, which has O_DIRECT and is opened when it is first needed. It
/// implements Store::start and PageCache::bypass for a local file. Thread-safe.
class UncachedFile {
 public:
  /// The descriptor `buffered` and `traits` must outlive this object. It sets `traits.alignment`.
  UncachedFile(int buffered, std::filesystem::path path, Opening opening, StoreTraits& traits,
               std::shared_ptr<SharedIoQueue> queue);

  /// Why O_DIRECT does not work for the file, as far as that is known yet.
  std::optional<Reason> refusal();
  /// The O_DIRECT descriptor. Throws RouteUnavailable if there is a `refusal()`.
  int descriptor();
  void start(const Access& access, Completion done);
  void perform(Access access);
  /// Why the queue is not io_uring. Unset if it is, or if this file has not used the queue.
  std::optional<Reason> queue_fallback() { return queued_ ? queue_->fallback() : std::nullopt; }

 private:
  void open();
  bool advance(Access& access, std::int64_t result);

  const int buffered_;
  const std::filesystem::path path_;
  const Opening opening_;
  const StoreTraits& traits_;
  const std::shared_ptr<SharedIoQueue> queue_;
  std::once_flag opened_;
  Descriptor file_;
  bool touches_memory_ = false;  // before each read
  std::atomic<int> error_ = 0;
  std::atomic<bool> queued_ = false;
};

}  // namespace headrace::storage::local
