// cuFile's batch calls.
#include <condition_variable>
#include <deque>
#include <span>

#include "calls.hpp"
#include "process.hpp"

namespace headrace::dropin {
namespace {

// A cuFile batch. Each entry runs as a synchronous call on the process's thread pool.
class Batch {
 public:
  explicit Batch(unsigned capacity) : capacity_(capacity) {}
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch() { cancel(); }

  void submit(std::span<const BatchEntry> entries) {
    expect(entries.size() <= capacity_);
    for (const BatchEntry& entry : entries) {
      std::unique_lock lock(mutex_);
      ++unfinished_;
      const unsigned generation = generation_;
      lock.unlock();
      try {
        process().pool.submit([this, generation, cookie = entry.cookie, task = prepare(entry)] {
          finish(run(task, cookie, generation));
        });
      } catch (...) {
        finish({entry.cookie, BatchEvent::invalid, current_failure()});
      }
    }
  }

  unsigned take_events(unsigned min_events, std::span<BatchEvent> capacity,
                       const timespec* timeout) {
    std::unique_lock lock(mutex_);
    const auto enough = [&] { return events_.size() >= min_events || unfinished_ == 0; };
    constexpr time_t a_year = 365L * 24 * 3600;
    if (timeout == nullptr || timeout->tv_sec > a_year) {
      changed_.wait(lock, enough);
    } else {
      using namespace std::chrono;
      changed_.wait_for(lock, seconds(timeout->tv_sec) + nanoseconds(timeout->tv_nsec), enough);
    }
    unsigned count = 0;
    for (; count < capacity.size() && !events_.empty(); events_.pop_front()) {
      capacity[count++] = events_.front();
    }
    return count;
  }

  // Cancels the entries that have not started, and waits for those that are running.
  void cancel() {
    std::unique_lock lock(mutex_);
    ++generation_;
    changed_.wait(lock, [&] { return unfinished_ == 0; });
  }

 private:
  struct Task {
    std::shared_ptr<const FileHandle> file;
    Call call;
  };

  static Task prepare(const BatchEntry& entry) {
    expect(entry.mode == BatchEntry::batch_mode && (entry.opcode == 0 || entry.opcode == 1));
    return {
        process().files.find(entry.handle),
        {entry.opcode == 0 ? Direction::read : Direction::write, entry.base,
         process().buffers.region(entry.base, entry.size, entry.buffer_offset), entry.file_offset}};
  }

  BatchEvent run(const Task& task, void* cookie, unsigned generation) const {
    if (generation != generation_) return {cookie, BatchEvent::cancelled, 0};
    try {
      return {cookie, BatchEvent::complete, task.file->transfer(task.call)};
    } catch (...) {
      return {cookie, BatchEvent::failed, current_failure()};
    }
  }

  void finish(const BatchEvent& event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(event);
    --unfinished_;
    changed_.notify_all();
  }

  const unsigned capacity_;
  std::atomic<unsigned> generation_ = 0;  // entries submitted before a cancel do not start
  std::mutex mutex_;
  std::condition_variable changed_;
  unsigned unfinished_ = 0;
  std::deque<BatchEvent> events_;
};

Batch& batch_of(void* batch) {
  expect(batch != nullptr);
  return *static_cast<Batch*>(batch);
}

}  // namespace

Status cuFileBatchIOSetUp(void** batch, unsigned capacity) {
  expect(batch != nullptr && capacity > 0);
  *batch = new Batch(capacity);
  return {};
}

Status cuFileBatchIOSubmit(void* batch, unsigned count, BatchEntry* entries, unsigned /*flags*/) {
  expect(entries != nullptr && count > 0);
  batch_of(batch).submit({entries, count});
  return {};
}

Status cuFileBatchIOGetStatus(void* batch, unsigned min_events, unsigned* count, BatchEvent* events,
                              timespec* timeout) {
  expect(count != nullptr && events != nullptr);
  // Some programs pass 0 in `count`, meaning as many events as they wait for.
  const unsigned capacity = *count == 0 ? min_events : *count;
  *count = batch_of(batch).take_events(std::min(min_events, capacity), {events, capacity}, timeout);
  return {};
}

Status cuFileBatchIOCancel(void* batch) {
  batch_of(batch).cancel();
  return {};
}

void cuFileBatchIODestroy(void* batch) { delete static_cast<Batch*>(batch); }

}  // namespace headrace::dropin
