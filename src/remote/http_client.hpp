#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "curl_loop.hpp"
#include "pace.hpp"

namespace headrace {

/// Spreads calls over a few loops, as many at once on each server as its pace allows. Thread-safe.
/// Threads start as they are needed. Every call must have ended before it does.
class HttpClient {
 public:
  HttpClient(unsigned most_threads, unsigned connections)
      : most_loops_(most_threads), connections_(connections) {}
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient();

  /// If this throws, the call does not start. One that is urgent goes ahead of those that wait.
  void start(std::uint64_t server, std::shared_ptr<Call> call, bool is_urgent);
  /// Runs a short task, which must not throw, on a thread of the client's.
  void after(Clock::duration delay, std::function<void()> task);

  Pace pace_of(std::uint64_t server);

 private:
  struct Server {
    explicit Server(unsigned connections) : pace(connections) {}
    Pace pace;
    unsigned running = 0;
    std::deque<std::shared_ptr<Call>> waiting;
  };
  struct Lane {
    explicit Lane(unsigned connections) : loop(connections) {}
    CurlLoop loop;
    unsigned running = 0;
  };

  void start_timer();
  Server& server_of(std::uint64_t server);
  Lane& idlest_lane();
  void dispatch(Server& server);
  void keep_time();
  std::vector<std::function<void()>> take_due();

  const unsigned most_loops_;
  const unsigned connections_;
  std::mutex mutex_;  // guards what follows; never held while a call ends or a task runs
  std::condition_variable changed_;
  std::map<std::uint64_t, Server> servers_;
  std::multimap<Clock::time_point, std::function<void()>> tasks_;
  bool stopping_ = false;
  std::thread timer_;
  std::list<Lane> lanes_;
};

}  // namespace headrace
