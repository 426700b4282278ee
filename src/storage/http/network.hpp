#pragma once

#include <algorithm>
#include <mutex>
#include <optional>

#include "node/settings.hpp"
#include "node/system.hpp"
#include "storage/http/http_client.hpp"
#include "util/fork.hpp"
#include "util/threads.hpp"

namespace headrace::storage::http {

/// An engine's threads and connections for URLs. They start at first use, and again in a forked
/// child.
///
/// Nothing that runs on those threads may own the Network, since its destructor joins them.
class Network {
 public:
  explicit Network(node::Settings settings) : settings_(std::move(settings)) {}

  const node::Settings& settings() const { return settings_; }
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
    constexpr unsigned max_threads = 8;
    State& state = state_.get();
    std::call_once(state.once, [&] {
      const unsigned threads = std::min(
          {max_threads, static_cast<unsigned>(settings_.threads), node::cpu_allowance().usable});
      state.pool.emplace("headrace-cache", 2 * threads);
      state.client.emplace(threads, static_cast<unsigned>(settings_.connections));
    });
    return state;
  }

  const node::Settings settings_;
  PerProcess<State> state_;
};

}  // namespace headrace::storage::http
