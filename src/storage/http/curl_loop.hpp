#pragma once

#include <functional>
#include <memory>

#include "storage/http/message.hpp"

namespace headrace::storage::http {

/// A thread that runs calls concurrently on libcurl's multi interface, and keeps their connections.
/// It follows no redirect and retries nothing.
class CurlLoop {
 public:
  /// Runs on the loop's thread.
  using OnEnd = std::function<void(Reply)>;

  explicit CurlLoop(unsigned kept_connections);
  CurlLoop(const CurlLoop&) = delete;
  CurlLoop& operator=(const CurlLoop&) = delete;
  /// Every call must have ended.
  ~CurlLoop();

  /// Thread-safe. `on_end` is called instead of the call's own, and the call must live until then.
  void start(HttpCall& call, OnEnd on_end);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace headrace::storage::http
