#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>

#include "headrace/error.hpp"
#include "headrace/save.hpp"
#include "poll.hpp"
#include "process_id.hpp"

namespace headrace {

/// How far a save has come. Only the queue moves it past a milestone.
struct PendingSave {
  explicit PendingSave(std::filesystem::path path) : subject(std::move(path)) {}

  static PendingSave& of(const Save& save) { return *save.pending_; }
  static Save handle_for(std::shared_ptr<PendingSave> pending) { return Save(std::move(pending)); }

  const std::filesystem::path subject;
  const pid_t process = process_id();
  std::atomic<bool> is_staged = false;
  std::atomic<bool> is_done = false;  ///< The next two do not change afterwards.
  std::optional<Error> error;
  Report report;
  std::atomic<bool> is_seen = false;  ///< Somebody has been given the error.
  std::atomic<bool> is_cancelled = false;
  bool is_printed = false;      ///< Guarded by the queue's mutex, as is the next.
  bool stops_next_save = true;  ///< Whether the next save throws its unseen error.
};

/// The saves of this process that are under way, which write in the order that they were made, and
/// the failures that nobody has seen. At exit it waits for the saves, and an unseen failure turns
/// an exit status of 0 into 1. Thread-safe.
class SaveQueue {
 public:
  /// This process's own. It is never destroyed.
  static SaveQueue& get();

  /// Where a save uses a GPU, CUDA must have started.
  void add(const std::shared_ptr<PendingSave>& save, bool uses_gpu);
  void wait_for_turn(const PendingSave& save, const Poll& poll);
  void mark_staged(PendingSave& save);
  /// Its report or its error must be set.
  void end(const std::shared_ptr<PendingSave>& save);

  /// Waits for one of a save's milestones.
  void wait(const std::atomic<bool>& milestone, const Poll& poll);
  /// Waits for those that are under way now, or for those of them that have this subject.
  void wait_for_earlier(const std::optional<std::filesystem::path>& subject, const Poll& poll);
  /// Waits for the oldest if more than `allowed` are under way, and says whether it did.
  bool wait_for_oldest(std::size_t allowed, const Poll& poll);

  /// Throws the oldest failure that nobody has seen.
  void throw_unseen();
  /// Prints each such failure once, and returns whether there is any.
  bool print_unseen();

 private:
  template <class Condition>
  void wait_until(Condition condition, const Poll& poll);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<PendingSave>> running_;
  std::deque<std::shared_ptr<PendingSave>> failed_;
};

}  // namespace headrace
