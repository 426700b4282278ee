#include "http_client.hpp"

#include <algorithm>

#include "headrace/error.hpp"
#include "threads.hpp"

namespace headrace {

HttpClient::~HttpClient() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (timer_.joinable()) timer_.join();
}

void HttpClient::start(std::uint64_t server, std::shared_ptr<Call> call, bool is_urgent) {
  const std::lock_guard lock(mutex_);
  start_timer();
  if (lanes_.empty()) lanes_.emplace_back(connections_);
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

Pace HttpClient::pace_of(std::uint64_t server) {
  const std::lock_guard lock(mutex_);
  return server_of(server).pace;
}

void HttpClient::start_timer() {
  if (!timer_.joinable()) timer_ = start_thread("headrace-timer", {}, [this] { keep_time(); });
}

HttpClient::Server& HttpClient::server_of(std::uint64_t server) {
  return servers_.try_emplace(server, connections_).first->second;
}

// Of equals it is the first, so that a light load keeps to a few connections.
HttpClient::Lane& HttpClient::idlest_lane() {
  Lane& idlest = *std::ranges::min_element(lanes_, {}, &Lane::running);
  if (idlest.running == 0 || lanes_.size() >= most_loops_) return idlest;
  try {
    return lanes_.emplace_back(connections_);
  } catch (const Error&) {
    return idlest;
  }
}

void HttpClient::dispatch(Server& server) {
  for (; !server.waiting.empty() && server.running < server.pace.depth();
       server.waiting.pop_front()) {
    const std::shared_ptr<Call>& call = server.waiting.front();
    Lane& lane = idlest_lane();
    ++server.running;
    ++lane.running;
    lane.loop.start(*call, [this, &server, &lane, call](Reply reply) {
      {
        const std::lock_guard lock(mutex_);
        server.pace.note(reply, server.running--, Clock::now());
        --lane.running;
        dispatch(server);
      }
      call->end(std::move(reply));
    });
  }
}

std::vector<std::function<void()>> HttpClient::take_due() {
  std::vector<std::function<void()>> due;
  while (!tasks_.empty() && tasks_.begin()->first <= Clock::now()) {
    due.push_back(std::move(tasks_.extract(tasks_.begin()).mapped()));
  }
  // These must not wait for another transfer's calls, which may have stalled.
  for (auto& [number, server] : servers_) {
    for (auto& call : server.waiting) {
      if (!call->is_abandoned()) continue;
      due.emplace_back([ended = std::move(call)] { ended->end({.fault = Fault::abandoned}); });
    }
    std::erase(server.waiting, nullptr);
  }
  return due;
}

void HttpClient::keep_time() {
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

}  // namespace headrace
