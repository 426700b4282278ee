#pragma once

#include <sys/stat.h>

#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>

#include "io_queue.hpp"
#include "store.hpp"

namespace headrace {

/// A file's second descriptor, which has O_DIRECT and is opened when it is first needed. It serves
/// the calls of the same names in Store. Thread-safe.
class UncachedFile {
 public:
  /// `buffered` and `traits` must outlive it. It sets the alignment in those.
  UncachedFile(int buffered, std::filesystem::path path, Opening opening, StoreTraits& traits,
               std::shared_ptr<SharedIoQueue> queue);

  std::optional<Reason> refusal();
  /// Throws a Refusal where there is none.
  int descriptor();
  void start(const Access& access, Completion done);
  void perform(Access access);
  /// Why its queue is not io_uring, where it has used that.
  std::optional<Reason> queue_fallback() { return queued_ ? queue_->fallback() : std::nullopt; }

 private:
  void open();
  bool take(Access& access, std::int64_t result);

  const int buffered_;
  const std::filesystem::path path_;
  const Opening opening_;
  const StoreTraits& traits_;
  const std::shared_ptr<SharedIoQueue> queue_;
  std::once_flag opened_;
  Descriptor file_;
  std::atomic<int> error_ = 0;
  std::atomic<bool> queued_ = false;
};

}  // namespace headrace
