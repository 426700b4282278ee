#include "save_queue.hpp"

#include <array>
#include <cstdio>
#include <cstdlib>

#include "durable.hpp"
#include "fail.hpp"
#include "headrace/detail/saving.hpp"
#include "per_process.hpp"

namespace headrace {
namespace {

void finish_saves() {
  SaveQueue::get().wait_for_earlier(std::nullopt, nullptr);
  SaveQueue::get().print_unseen();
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
  // The last handler runs first, and one of these must run before CUDA's own.
  static std::array<std::atomic<bool>, 2> has_handler{};
  if (!has_handler.at(uses_gpu ? 1 : 0).exchange(true))
    static_cast<void>(std::atexit(finish_saves));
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

std::optional<Error> SaveQueue::take_unseen() {
  const std::lock_guard lock(mutex_);
  while (!failed_.empty()) {
    const auto save = std::move(failed_.front());
    failed_.pop_front();
    if (!save->is_seen.exchange(true)) return own_copy(*save->error);
  }
  return std::nullopt;
}

void SaveQueue::throw_unseen() {
  const auto error = take_unseen();
  if (!error) return;
  throw Error(
      error->kind(),
      fmt::format("this save was not begun, because an earlier one failed: {}", error->what()),
      error->system_error());
}

void SaveQueue::print_unseen() {
  while (const auto error = take_unseen()) {
    static_cast<void>(std::fprintf(stderr, "headrace: %s\n", error->what()));
  }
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

void detail::print_unseen_failures() { SaveQueue::get().print_unseen(); }

}  // namespace headrace
