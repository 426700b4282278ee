#include "checkpoint/save_queue.hpp"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "util/error.hpp"
#include "util/fork.hpp"

namespace headrace::checkpoint {
namespace {

// Whether an exit handler is registered: for saves from the host, and for saves from a GPU.
// Handlers run in reverse order, and the second one must run before CUDA's own.
std::atomic<bool>& has_exit_handler(bool uses_gpu) {
  static std::array<std::atomic<bool>, 2> flags{};
  return flags.at(uses_gpu ? 1 : 0);
}

// glibc lets a handler call exit again: the remaining handlers still run, with the new status.
void finish_saves_at_exit(int status, void* is_registered) {
  *static_cast<std::atomic<bool>*>(is_registered) = false;  // a later handler may save too
  if (finish_saves() && status == 0)
    std::exit(EXIT_FAILURE);  // NOLINT(concurrency-mt-unsafe): the process is already exiting
}

void check_process(const PendingSave& save) {
  if (save.process == process_id()) return;
  fail(ErrorKind::argument, "this save belongs to the process that this one was forked from");
}

}  // namespace

SaveQueue& SaveQueue::get() { return one_per_process<SaveQueue>(); }

void SaveQueue::add(const std::shared_ptr<PendingSave>& save, bool uses_gpu) {
  std::atomic<bool>& is_registered = has_exit_handler(uses_gpu);
  if (!is_registered.exchange(true))
    static_cast<void>(::on_exit(finish_saves_at_exit, &is_registered));
  const std::lock_guard lock(mutex_);
  running_.push_back(save);
}

void SaveQueue::wait_for_turn(const PendingSave& save) {
  std::unique_lock lock(mutex_);
  wait_cancellably(changed_, lock, [&] { return running_.front().get() == &save; });
}

void SaveQueue::mark_sources_read(PendingSave& save) {
  const std::lock_guard lock(mutex_);
  save.are_sources_read = true;
  changed_.notify_all();
}

void SaveQueue::set_epilogue(std::function<void(Report&)> epilogue) {
  const std::lock_guard lock(mutex_);
  running_.front()->epilogue = std::move(epilogue);
}

void SaveQueue::end(const std::shared_ptr<PendingSave>& save) {
  std::unique_lock lock(mutex_);
  std::erase(running_, save);
  save->are_sources_read = true;
  save->is_written = true;
  if (save->error) {
    failed_.push_back(save);
  } else if (save->epilogue) {
    in_epilogue_.push_back(save);
    changed_.notify_all();
    lock.unlock();
    std::exchange(save->epilogue, nullptr)(save->report);
    lock.lock();
    std::erase(in_epilogue_, save);
  }
  save->is_done = true;
  changed_.notify_all();
}

void SaveQueue::wait(const std::atomic<bool>& milestone) {
  std::unique_lock lock(mutex_);
  wait_cancellably(changed_, lock, [&] { return milestone.load(); });
}

void SaveQueue::wait_for_each(const Saves& saves, std::atomic<bool> PendingSave::* milestone,
                              const std::optional<storage::Location>& destination) {
  std::unique_lock lock(mutex_);
  const std::vector earlier(saves.begin(), saves.end());
  lock.unlock();
  for (const auto& save : earlier) {
    if (!destination || save->destination.canonical() == destination->canonical())
      wait((*save).*milestone);
  }
}

void SaveQueue::wait_for_earlier(const std::optional<storage::Location>& destination) {
  wait_for_each(running_, &PendingSave::is_written, destination);
}

void SaveQueue::wait_until_done(const std::optional<storage::Location>& destination) {
  wait_for_earlier(destination);
  wait_for_each(in_epilogue_, &PendingSave::is_done, destination);
}

bool SaveQueue::wait_for_oldest(std::size_t allowed) {
  std::unique_lock lock(mutex_);
  if (running_.size() <= allowed) return false;
  const auto oldest = running_.front();
  lock.unlock();
  wait(oldest->is_written);
  return true;
}

void SaveQueue::throw_unseen_error() {
  const std::lock_guard lock(mutex_);
  std::erase_if(failed_, [](const auto& save) { return save->is_error_seen.load(); });
  for (const auto& save : failed_) {
    if (!save->stops_next_save || save->is_error_seen.exchange(true)) continue;
    const Error& error = *save->error;
    throw with_message(
        error,
        fmt::format("this save was not begun, because an earlier one failed: {}", error.what()));
  }
}

bool SaveQueue::print_unseen_errors() {
  const std::lock_guard lock(mutex_);
  std::erase_if(failed_, [](const auto& save) { return save->is_error_seen.load(); });
  for (const auto& save : failed_) {
    save->stops_next_save = false;  // a last save in an exit handler must still be written
    if (!std::exchange(save->is_error_printed, true))
      static_cast<void>(std::fprintf(stderr, "headrace: %s\n", save->error->what()));
  }
  return !failed_.empty();
}

bool ends_with_unseen_error(const Save& save) {
  const PendingSave& pending = PendingSave::of(save);
  const auto scope = CancelScope::uninterruptible();
  SaveQueue::get().wait(pending.is_done);
  return pending.error && !pending.is_error_seen;
}

bool finish_saves() {
  const auto scope = CancelScope::uninterruptible();
  SaveQueue::get().wait_until_done();
  return SaveQueue::get().print_unseen_errors();
}

Save record_failed_save(const std::string& message) {
  const auto pending = std::make_shared<PendingSave>(storage::Location());
  pending->error = Error(ErrorKind::storage, message);
  pending->stops_next_save = false;
  SaveQueue::get().add(pending, false);
  SaveQueue::get().end(pending);
  return PendingSave::handle_for(pending);
}

}  // namespace headrace::checkpoint

namespace headrace {

void Save::wait_staged(const std::function<void()>& poll) const {
  checkpoint::check_process(*pending_);
  const CancelScope scope(poll);
  checkpoint::SaveQueue::get().wait(pending_->are_sources_read);
}

bool Save::done() const {
  checkpoint::check_process(*pending_);
  return pending_->is_done;
}

Report Save::result(const std::function<void()>& poll) const {
  checkpoint::check_process(*pending_);
  const CancelScope scope(poll);
  checkpoint::SaveQueue::get().wait(pending_->is_done);
  if (!pending_->error) return pending_->report;
  pending_->is_error_seen = true;
  // A plain copy would share its text with the save, which another thread may free.
  throw with_message(*pending_->error, pending_->error->what());
}

}  // namespace headrace
