#include "save_queue.hpp"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "durable.hpp"
#include "fail.hpp"
#include "headrace/detail/saving.hpp"
#include "per_process.hpp"

namespace headrace {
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
  if (detail::finish_saves() && status == 0)
    std::exit(EXIT_FAILURE);  // NOLINT(concurrency-mt-unsafe): the process is already exiting
}

// A plain copy would share its text with the save, which another thread may free.
Error own_copy(const Error& error) { return {error.kind(), error.what(), error.system_error()}; }

void check_process(const PendingSave& save) {
  if (save.process == process_id()) return;
  fail(ErrorKind::argument, "this save belongs to the process that this one was forked from");
}

}  // namespace

SaveQueue& SaveQueue::get() {
  static auto* const queue = new PerProcess<SaveQueue>();
  return queue->get();
}

template <class Condition>
void SaveQueue::wait_until(Condition condition, const Poll& poll) {
  std::unique_lock lock(mutex_);
  if (!poll) return changed_.wait(lock, condition);
  while (!changed_.wait_for(lock, poll_interval, condition)) {
    lock.unlock();
    poll();
    lock.lock();
  }
}

void SaveQueue::add(const std::shared_ptr<PendingSave>& save, bool uses_gpu) {
  std::atomic<bool>& is_registered = has_exit_handler(uses_gpu);
  if (!is_registered.exchange(true))
    static_cast<void>(::on_exit(finish_saves_at_exit, &is_registered));
  const std::lock_guard lock(mutex_);
  running_.push_back(save);
}

void SaveQueue::wait_for_turn(const PendingSave& save, const Poll& poll) {
  wait_until([&] { return running_.front().get() == &save; }, poll);
}

void SaveQueue::mark_staged(PendingSave& save) {
  const std::lock_guard lock(mutex_);
  save.is_staged = true;
  changed_.notify_all();
}

void SaveQueue::end(const std::shared_ptr<PendingSave>& save) {
  const std::lock_guard lock(mutex_);
  std::erase(running_, save);
  if (save->error) failed_.push_back(save);
  save->is_staged = true;
  save->is_done = true;
  changed_.notify_all();
}

void SaveQueue::wait(const std::atomic<bool>& milestone, const Poll& poll) {
  wait_until([&] { return milestone.load(); }, poll);
}

void SaveQueue::wait_for_earlier(const std::optional<std::filesystem::path>& subject,
                                 const Poll& poll) {
  std::unique_lock lock(mutex_);
  const auto earlier = running_;
  lock.unlock();
  for (const auto& save : earlier) {
    if (!subject || real_path(save->subject) == real_path(*subject)) wait(save->is_done, poll);
  }
}

bool SaveQueue::wait_for_oldest(std::size_t allowed, const Poll& poll) {
  std::unique_lock lock(mutex_);
  if (running_.size() <= allowed) return false;
  const auto oldest = running_.front();
  lock.unlock();
  wait(oldest->is_done, poll);
  return true;
}

void SaveQueue::throw_unseen() {
  const std::lock_guard lock(mutex_);
  std::erase_if(failed_, [](const auto& save) { return save->is_seen.load(); });
  for (const auto& save : failed_) {
    if (!save->stops_next_save || save->is_seen.exchange(true)) continue;
    const Error& error = *save->error;
    throw Error(
        error.kind(),
        fmt::format("this save was not begun, because an earlier one failed: {}", error.what()),
        error.system_error());
  }
}

bool SaveQueue::print_unseen() {
  const std::lock_guard lock(mutex_);
  std::erase_if(failed_, [](const auto& save) { return save->is_seen.load(); });
  for (const auto& save : failed_) {
    save->stops_next_save = false;  // a last save in an exit handler must still be written
    if (!std::exchange(save->is_printed, true))
      static_cast<void>(std::fprintf(stderr, "headrace: %s\n", save->error->what()));
  }
  return !failed_.empty();
}

void Save::wait_staged(const std::function<void()>& poll) const {
  check_process(*pending_);
  SaveQueue::get().wait(pending_->is_staged, poll);
}

bool Save::done() const {
  check_process(*pending_);
  return pending_->is_done;
}

Report Save::result(const std::function<void()>& poll) const {
  check_process(*pending_);
  SaveQueue::get().wait(pending_->is_done, poll);
  if (!pending_->error) return pending_->report;
  pending_->is_seen = true;
  throw own_copy(*pending_->error);
}

bool detail::ends_unseen(const Save& save) {
  const PendingSave& pending = PendingSave::of(save);
  SaveQueue::get().wait(pending.is_done, nullptr);
  return pending.error && !pending.is_seen;
}

bool detail::finish_saves() {
  SaveQueue::get().wait_for_earlier(std::nullopt, nullptr);
  return SaveQueue::get().print_unseen();
}

Save detail::failed_save(const std::string& message) {
  const auto pending = std::make_shared<PendingSave>("");
  pending->error = Error(ErrorKind::storage, message);
  pending->stops_next_save = false;
  SaveQueue::get().add(pending, false);
  SaveQueue::get().end(pending);
  return PendingSave::handle_for(pending);
}

void detail::mark_seen(const Save& save) { PendingSave::of(save).is_seen = true; }

}  // namespace headrace
