#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "storage/http/concurrency_limit.hpp"
#include "storage/http/curl_loop.hpp"

namespace headrace::storage::http {

/// Spreads calls over a few CurlLoops, within each server's ConcurrencyLimit. Threads start as they
/// are needed. Every call must have ended before the client is destroyed. Thread-safe.
class HttpClient {
 public:
  HttpClient(unsigned max_threads, unsigned connections)
      : max_workers_(max_threads), connections_(connections) {}
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient();

  /// If this throws, the call does not start. An urgent call goes ahead of those that wait.
  void start(std::uint64_t server, std::shared_ptr<HttpCall> call, bool is_urgent);
  /// Runs a short task, which must not throw, on a thread of the client's.
  void after(Clock::duration delay, std::function<void()> task);

  ConcurrencyLimit concurrency_limit_of(std::uint64_t server);

 private:
  struct Server {
    explicit Server(unsigned connections) : limit(connections) {}
    ConcurrencyLimit limit;
    unsigned running = 0;
    std::deque<std::shared_ptr<HttpCall>> waiting;
  };
  struct Worker {
    explicit Worker(unsigned connections) : loop(connections) {}
    CurlLoop loop;
    unsigned running = 0;
  };

  void start_timer();
  Server& server_of(std::uint64_t server);
  Worker& idlest_worker();
  void dispatch(Server& server);
  void run_timer();
  std::vector<std::function<void()>> take_due();

  const unsigned max_workers_;
  const unsigned connections_;
  std::mutex mutex_;  // guards what follows; never held while a call ends or a task runs
  std::condition_variable changed_;
  std::map<std::uint64_t, Server> servers_;
  std::multimap<Clock::time_point, std::function<void()>> tasks_;
  bool stopping_ = false;
  std::thread timer_;
  std::list<Worker> workers_;
};

}  // namespace headrace::storage::http
