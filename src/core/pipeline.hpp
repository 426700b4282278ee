#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backlog.hpp"
#include "meter.hpp"

namespace headrace {

/// The threads that run plans for one device. Every chunk takes the same steps:
///
///   to read:   lease -> storage step -> device step -> wait for the fence -> release
///   to write:  lease -> device step -> wait for the fence -> storage step -> release
///
/// Workers take the steps, and one more thread sleeps on the fences, in order. For a brief transfer
/// those hand-overs would cost more than the work, so its caller may take the steps itself. Frames
/// that a GPU decodes have a second fence, after the release, and that has a thread of its own.
class Pipeline {
 public:
  /// Counts a thread that waits for a transfer, or works on it.
  class Caller {
   public:
    Caller(Pipeline& pipeline, const Ledger& ledger);
    Caller(const Caller&) = delete;
    Caller& operator=(const Caller&) = delete;
    ~Caller();

   private:
    Pipeline& pipeline_;
    const Ledger& ledger_;
    const std::optional<Clock::time_point> since_;
  };

  Pipeline(std::unique_ptr<Device> device, Sizing sizing, Meter meter);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  /// Every transfer must have drained.
  ~Pipeline();

  Device& device() const { return *device_; }
  const Sizing& sizing() const { return sizing_; }
  /// The most of the device's memory that decoding frames takes.
  std::uint64_t decoder_bytes() const {
    return decoder_ ? sizing_.decode_lanes * sizing_.decode_lane_size : 0;
  }
  /// Roughly how many workers have nothing to do. At least one.
  unsigned spare_threads() const;
  /// Whether so many callers wait that they would do their own work faster than the workers.
  bool is_crowded() const { return callers_ > std::max(2U, sizing_.threads / 2); }

  /// Opens the chunks in the ledger, and queues them behind the work now on the ledger's stream.
  /// With `start_here`, the calling thread takes the first through, if that can start now.
  void submit(Plan plan, Store& store, Ledger& ledger, bool start_here = false);
  /// Runs one of a ledger's queued chunks on the calling thread. False if none should start.
  bool help(Ledger& ledger);
  /// Closes the chunks of a failed ledger that have not started.
  void withdraw(Ledger& ledger);

 private:
  enum class Runner : std::uint8_t { worker, caller };
  // A stream may call back after the pipeline has gone.
  struct Doorbell {
    std::mutex mutex;
    Pipeline* pipeline = nullptr;
  };
  struct Fenced {
    std::deque<std::unique_ptr<Job>> jobs;
    std::condition_variable queued;
  };

  void stop();
  void work();
  void sleep(std::unique_lock<std::mutex>& lock);
  void retire(Fenced& fenced);
  bool wait_for_fence(Job& job);
  void pass_on(std::unique_ptr<Job> job);
  Jobs open(Plan plan, Store& store, Ledger& ledger, DecodeQueue* decoder);
  void queue_after_stream(Jobs jobs, Ledger& ledger);
  void run(std::unique_ptr<Job> job, Runner runner);
  void advance(std::unique_ptr<Job>& job, Runner runner);
  void take_storage_step(std::unique_ptr<Job>& job, Runner runner);
  void take_device_step(std::unique_ptr<Job>& job, Runner runner);
  void start_accesses(std::unique_ptr<Job> job, const std::vector<Access>& accesses);
  void reroute(const Job& job, Choice choice);
  void recover(const Job& job, const std::exception_ptr& error);
  void release(Job& job);
  void finish(std::unique_ptr<Job> job, bool delivered);

  const std::unique_ptr<Device> device_;
  const Sizing sizing_;
  const Meter meter_;
  const std::unique_ptr<DecodeQueue> decoder_;  // null where only the CPU decodes
  const std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  std::atomic<std::size_t> open_jobs_ = 0;
  std::atomic<unsigned> callers_ = 0;

  std::mutex mutex_;  // guards what follows; never held during I/O or a device call
  Backlog backlog_;
  Fenced copying_;
  Fenced decoding_;
  bool stopping_ = false;
  bool callers_help_ = false;  // since the last watch began
  bool is_watched_ = false;
  std::condition_variable runnable_;

  std::vector<std::thread> threads_;
};

}  // namespace headrace
