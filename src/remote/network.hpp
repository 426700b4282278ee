#pragma once

#include <algorithm>
#include <mutex>
#include <optional>

#include "blocking_pool.hpp"
#include "http_client.hpp"
#include "per_process.hpp"
#include "settings.hpp"
#include "system.hpp"

namespace headrace {

/// An engine's threads and connections for URLs. A forked child gets its own.
///
/// Nothing that runs on those threads may own it, since its end waits for them.
class Network {
 public:
  explicit Network(Settings settings) : settings_(std::move(settings)) {}

  const Settings& settings() const { return settings_; }
  HttpClient& client() { return *started().client; }
  /// For the node cache's reads, writes and checksums, which must not hold up a connection.
  BlockingPool& pool() { return *started().pool; }

 private:
  struct State {
    std::once_flag once;
    std::optional<BlockingPool> pool;
    std::optional<HttpClient> client;  // last, since its threads submit to the pool
  };

  State& started() {
    // One thread decrypts about 2 GB/s.
    constexpr unsigned most_threads = 8;
    State& state = state_.get();
    std::call_once(state.once, [&] {
      const unsigned threads = std::min(
          {most_threads, static_cast<unsigned>(settings_.threads), cpu_allowance().usable});
      state.pool.emplace("headrace-cache", 2 * threads);
      state.client.emplace(threads, static_cast<unsigned>(settings_.connections));
    });
    return state;
  }

  const Settings settings_;
  PerProcess<State> state_;
};

}  // namespace headrace
