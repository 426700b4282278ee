// The queue of this process's background saves, and of their failures.
//
// An error is unseen until some caller has been given it. The next save throws an unseen error. If
// there is no next save, the error is printed at exit, and turns an exit status of 0 into 1.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "headrace/error.hpp"
#include "headrace/save.hpp"
#include "storage/location.hpp"
#include "util/cancel.hpp"
#include "util/fork.hpp"

namespace headrace {

/// The state behind a Save handle.
struct PendingSave {
  explicit PendingSave(storage::Location location) : destination(std::move(location)) {}

  static PendingSave& of(const Save& save) { return *save.pending_; }
  static Save handle_for(std::shared_ptr<PendingSave> pending) { return Save(std::move(pending)); }

  const storage::Location destination;
  const pid_t process = process_id();
  /// The save's progress. Both are set before the save starts.
  std::uint64_t bytes = 0;
  std::function<std::uint64_t()> bytes_written;
  /// The milestones, which only the SaveQueue sets. After the first, the caller's tensors are no
  /// longer read. After the second, the next save may write. After the third, `error` and `report`
  /// do not change.
  std::atomic<bool> are_sources_read = false;
  std::atomic<bool> is_written = false;
  std::atomic<bool> is_done = false;
  std::optional<Error> error;
  Report report;
  std::atomic<bool> is_error_seen = false;
  CancelSource cancel_source;
  /// Runs between the last two milestones, unless the save has failed. It must not throw.
  std::function<void(Report&)> epilogue;
  /// The queue's mutex guards these two.
  bool is_error_printed = false;
  bool stops_next_save = true;  ///< Whether the next save throws this one's unseen error.
};

}  // namespace headrace

namespace headrace::checkpoint {

/// Saves write one at a time, in the order in which they were added. The process waits for them at
/// exit. Thread-safe, and each wait can be cancelled.
class SaveQueue {
 public:
  /// This process's queue, which is never destroyed.
  static SaveQueue& get();

  /// If `uses_gpu`, CUDA must already be initialized.
  void add(const std::shared_ptr<PendingSave>& save, bool uses_gpu);
  /// Waits until all saves that were added before this one have ended.
  void wait_for_turn(const PendingSave& save);
  void mark_sources_read(PendingSave& save);
  /// Gives an epilogue to the save whose turn it is. Only that save's thread may call this.
  void set_epilogue(std::function<void(Report&)> epilogue);
  /// Ends the save's turn, and runs its epilogue. The save's report or its error must be set.
  void end(const std::shared_ptr<PendingSave>& save);

  /// Waits for one of a save's milestones.
  void wait(const std::atomic<bool>& milestone);
  /// Waits until the saves that are under way now, or those of them that have this destination,
  /// are written.
  void wait_for_earlier(const std::optional<storage::Location>& destination = std::nullopt);
  /// Like `wait_for_earlier`, but also waits for the epilogues.
  void wait_until_done(const std::optional<storage::Location>& destination = std::nullopt);
  /// If more than `allowed` saves are under way, waits for the oldest one only, and returns true.
  bool wait_for_oldest(std::size_t allowed);

  /// Throws the oldest unseen error, if there is one.
  void throw_unseen_error();
  /// Prints each unseen error once on standard error, and returns whether there is any.
  bool print_unseen_errors();

 private:
  using Saves = std::deque<std::shared_ptr<PendingSave>>;

  void wait_for_each(const Saves& saves, std::atomic<bool> PendingSave::* milestone,
                     const std::optional<storage::Location>& destination);

  std::mutex mutex_;
  std::condition_variable changed_;
  Saves running_;
  Saves in_epilogue_;
  Saves failed_;
};

/// Waits for a save's end, and returns whether it has an unseen error. It cannot be cancelled.
bool ends_with_unseen_error(const Save& save);
/// Waits for all saves, and then does `print_unseen_errors`. It cannot be cancelled.
bool finish_saves();
/// Records a write that failed outside the queue as an unseen error. It is printed at exit unless
/// it is marked as seen, but it does not stop the next save.
Save record_failed_save(const std::string& message);

}  // namespace headrace::checkpoint
