#include "telemetry/counters.hpp"

#include <atomic>
#include <cmath>
#include <tuple>

#include "node/mounts.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"
#include "util/threads.hpp"

namespace headrace::telemetry {
namespace {

constexpr double microseconds = 1e6;
constexpr std::uint64_t other_drives = UINT64_MAX;

template <std::size_t Bounds>
void add_latency(Buckets<Bounds>& buckets, const Span& span) {
  const auto whole = std::chrono::ceil<std::chrono::microseconds>(span.end - span.begin);
  buckets.add(static_cast<std::uint64_t>(whole.count()), span.seconds());
}

const char* kind_of(const std::exception_ptr& thrown) {
  // In the order of the enumeration.
  constexpr std::array kinds{"not_found",     "storage", "format", "argument", "mismatch",
                             "out_of_memory", "route",   "device", "checksum"};
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (error.cause() == ErrorCause::cancelled) return "cancelled";
    return kinds.at(static_cast<std::size_t>(error.kind()));
  } catch (const std::bad_alloc&) {
    return "out_of_memory";
  } catch (...) {
    return "other";
  }
}

std::string mount_name(const FlowKey& key, const std::string& place) {
  const std::uint64_t drive = key.drive;
  if (drive == other_drives) return "other";
  if (drive == memory_drive) return "memory";
  if (key.route == Route::remote) return printable(place);
  std::error_code ignored;
  const auto mount =
      node::mount_of_device(node::read_mounts(), drive, std::filesystem::absolute(place, ignored));
  return mount ? printable(mount->point) : node::device_numbers(drive);
}

void add_totals(Stats& stats) {
  std::uint64_t not_direct = 0;
  for (const Traffic& traffic : stats.traffic) {
    stats.bytes += traffic.bytes;
    stats.operations += traffic.operations;
    stats.routes[traffic.route] += traffic.bytes;
    stats.devices[traffic.device] += traffic.bytes;
    for (const auto& [code, bytes] : traffic.not_direct) {
      stats.not_direct[code] += bytes;
      not_direct += bytes;
    }
  }
  if (not_direct == 0) return;
  stats.not_direct_share = static_cast<double>(not_direct) / static_cast<double>(stats.bytes);
}

}  // namespace

Counters& Counters::shared() { return one_per_process<Counters>(); }

Counters::Shard& Counters::own_shard() {
  static std::atomic<std::size_t> threads = 0;
  thread_local const std::size_t own = threads++;
  return shards_.at(own % shards_.size());
}

Counters::Flow& Counters::Shard::flow_of(FlowKey key, std::string_view place) {
  // A process that meets ever new mounts must not grow without end.
  constexpr std::size_t max_flows = 128;
  if (const auto found = std::ranges::find(flows, key, &Flow::key); found != flows.end()) {
    return *found;
  }
  if (flows.size() < max_flows || key.drive == other_drives) {
    return flows.emplace_back(Flow{key, std::string(place)});
  }
  key.drive = other_drives;
  return flow_of(key, place);
}

void Counters::count(const ChunkRecord& chunk) {
  Shard& shard = own_shard();
  const std::lock_guard lock(shard.mutex);
  Flow& flow =
      shard.flow_of(chunk.key, chunk.key.route == Route::remote ? chunk.origin : chunk.file);
  flow.bytes += chunk.bytes;
  flow.storage_bytes += chunk.storage_bytes;
  flow.operations += chunk.operations;
  if (!chunk.not_direct.empty()) {
    auto reason = flow.not_direct.find(chunk.not_direct);
    if (reason == flow.not_direct.end())
      reason = flow.not_direct.emplace(chunk.not_direct, 0).first;
    reason->second += chunk.bytes;
  }
  add_latency(flow.storage_latency, chunk.storage);
  add_latency(flow.device_latency, chunk.device);
  flow.depth.add(chunk.depth, chunk.depth);

  const std::int64_t number = chunk.storage.end.time_since_epoch() / Window::length;
  Window& window = flow.windows.at(static_cast<std::size_t>(number) % max_windows);
  if (window.number != number) window = {number};
  window.add({number, 1, chunk.storage_bytes, chunk.depth, chunk.storage.seconds()});
}

void Counters::count_wait(double caller_seconds, double stream_seconds) {
  Shard& shard = own_shard();
  const std::lock_guard lock(shard.mutex);
  shard.caller_wait += caller_seconds;
  shard.stream_wait += stream_seconds;
}

void Counters::count_retry(std::string_view cause) {
  const std::lock_guard lock(events_mutex_);
  ++events_.retries[std::string(cause)];
}

void Counters::count_error(const std::exception_ptr& error) {
  const std::lock_guard lock(events_mutex_);
  ++events_.errors[kind_of(error)];
}

void Counters::count_served(std::string_view hook, std::uint64_t bytes) {
  const std::lock_guard lock(events_mutex_);
  events_.served[std::string(hook)] += bytes;
}

void Counters::count_unserved(std::string_view reason, std::uint64_t bytes) {
  const std::lock_guard lock(events_mutex_);
  events_.unserved[std::string(reason)] += bytes;
  ++events_.unserved_calls[std::string(reason)];
}

void Counters::watch_pool(const void* owner, std::function<PoolUse()> measure) {
  const std::lock_guard lock(collect_mutex_);
  pools_[owner] = std::move(measure);
}

void Counters::forget_pool(const void* owner) {
  const std::lock_guard lock(collect_mutex_);
  pools_.erase(owner);
}

void Counters::Flow::add_to(Traffic& traffic, History& history) const {
  traffic.bytes += bytes;
  traffic.storage_bytes += storage_bytes;
  traffic.operations += operations;
  for (const auto& [code, count] : not_direct) traffic.not_direct[code] += count;
  storage_latency.add_to(traffic.storage_latency, microseconds);
  device_latency.add_to(traffic.device_latency, microseconds);
  depth.add_to(traffic.queue_depth, 1);
  for (const Window& window : windows) {
    if (window.chunks > 0) history[window.number].add(window);
  }
}

void Counters::add_pools(Stats& stats) {
  for (const auto& [owner, measure] : pools_) {
    const PoolUse use = measure();
    auto pool = std::ranges::find(stats.pools, use.device, &PoolUse::device);
    if (pool == stats.pools.end()) pool = stats.pools.insert(pool, {use.device});
    pool->capacity += use.capacity;
    pool->used += use.used;
    pool->peak += use.peak;
  }
  std::ranges::sort(stats.pools, {}, &PoolUse::device);
}

Stats Counters::collect() {
  std::unique_lock events_lock(events_mutex_);
  Stats stats = events_;
  events_lock.unlock();
  std::vector<Flow> flows;
  for (Shard& shard : shards_) {
    const std::lock_guard lock(shard.mutex);
    flows.insert(flows.end(), shard.flows.begin(), shard.flows.end());
    stats.caller_wait_seconds += shard.caller_wait;
    stats.stream_wait_seconds += shard.stream_wait;
  }
  const CpuTime cpu = own_threads_time();
  stats.user_seconds = cpu.user;
  stats.system_seconds = cpu.system;

  const std::lock_guard lock(collect_mutex_);
  add_pools(stats);
  using Labels = std::tuple<std::string, std::string, std::string, Route>;
  std::map<Labels, std::pair<Traffic, History>> merged;
  for (const Flow& flow : flows) {
    const auto [mount, is_new] = mounts_.try_emplace(flow.key.drive);
    if (is_new) mount->second = mount_name(flow.key, flow.place);
    const Labels labels{to_string(flow.key.device), mount->second, verb(flow.key.direction),
                        flow.key.route};
    auto& [traffic, history] = merged[labels];
    std::tie(traffic.device, traffic.mount, traffic.direction, traffic.route) = labels;
    flow.add_to(traffic, history);
  }
  std::vector<History> histories;
  for (auto& [labels, both] : merged) {
    stats.traffic.push_back(std::move(both.first));
    histories.push_back(std::move(both.second));
  }
  add_totals(stats);
  stats.diagnoses = diagnose(stats, histories);
  return stats;
}

}  // namespace headrace::telemetry

namespace headrace {

Stats stats() { return telemetry::Counters::shared().collect(); }

}  // namespace headrace
