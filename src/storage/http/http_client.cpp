#include "storage/http/http_client.hpp"

#include <algorithm>

#include "headrace/error.hpp"
#include "util/threads.hpp"

namespace headrace::storage::http {

HttpClient::~HttpClient() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (timer_.joinable()) timer_.join();
}

void HttpClient::start(std::uint64_t server, std::shared_ptr<HttpCall> call, bool is_urgent) {
  const std::lock_guard lock(mutex_);
  start_timer();
  if (workers_.empty()) workers_.emplace_back(connections_);
  Server& queue = server_of(server);
  queue.waiting.insert(is_urgent ? queue.waiting.begin() : queue.waiting.end(), std::move(call));
  dispatch(queue);
  if (queue.waiting.size() == 1) changed_.notify_one();
}

void HttpClient::after(Clock::duration delay, std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  start_timer();
  const auto added = tasks_.emplace(Clock::now() + delay, std::move(task));
  if (added == tasks_.begin()) changed_.notify_one();
}

ConcurrencyLimit HttpClient::concurrency_limit_of(std::uint64_t server) {
  const std::lock_guard lock(mutex_);
  return server_of(server).limit;
}

void HttpClient::start_timer() {
  if (!timer_.joinable()) timer_ = start_thread("headrace-timer", {}, [this] { run_timer(); });
}

HttpClient::Server& HttpClient::server_of(std::uint64_t server) {
  return servers_.try_emplace(server, connections_).first->second;
}

// Ties go to the first worker, so that a light load keeps to a few connections.
HttpClient::Worker& HttpClient::idlest_worker() {
  Worker& idlest = *std::ranges::min_element(workers_, {}, &Worker::running);
  if (idlest.running == 0 || workers_.size() >= max_workers_) return idlest;
  try {
    return workers_.emplace_back(connections_);
  } catch (const Error&) {
    return idlest;
  }
}

void HttpClient::dispatch(Server& server) {
  for (; !server.waiting.empty() && server.running < server.limit.depth();
       server.waiting.pop_front()) {
    const std::shared_ptr<HttpCall>& call = server.waiting.front();
    Worker& worker = idlest_worker();
    ++server.running;
    ++worker.running;
    worker.loop.start(*call, [this, &server, &worker, call](Reply reply) {
      {
        const std::lock_guard lock(mutex_);
        server.limit.note(reply.status, Clock::now());
        --server.running;
        --worker.running;
        dispatch(server);
      }
      call->on_end(std::move(reply));
    });
  }
}

std::vector<std::function<void()>> HttpClient::take_due() {
  std::vector<std::function<void()>> due;
  while (!tasks_.empty() && tasks_.begin()->first <= Clock::now()) {
    due.push_back(std::move(tasks_.extract(tasks_.begin()).mapped()));
  }
  // Cancelled calls must not wait behind another transfer's calls, which may have stalled.
  for (auto& [number, server] : servers_) {
    for (auto& call : server.waiting) {
      if (!call->is_cancelled()) continue;
      due.emplace_back([ended = std::move(call)] { ended->on_end({.fault = Fault::cancelled}); });
    }
    std::erase(server.waiting, nullptr);
  }
  return due;
}

void HttpClient::run_timer() {
  constexpr std::chrono::milliseconds watch_interval{50};
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (auto due = take_due(); !due.empty()) {
      lock.unlock();
      for (const auto& task : due) task();
      due.clear();
      lock.lock();
      continue;
    }
    const auto is_idle = [](const auto& each) { return each.second.waiting.empty(); };
    const auto watch = Clock::now() + watch_interval;
    if (tasks_.empty() && std::ranges::all_of(servers_, is_idle)) {
      changed_.wait(lock);
    } else {
      changed_.wait_until(lock, tasks_.empty() ? watch : std::min(watch, tasks_.begin()->first));
    }
  }
}

}  // namespace headrace::storage::http
