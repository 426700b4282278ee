#pragma once

#include <functional>
#include <memory>

#include "message.hpp"

namespace headrace {

/// A thread that runs calls side by side on libcurl's multi interface, and keeps their connections.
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

  /// Any thread may call it. The call must last until `on_end`, which stands in for its `end`.
  void start(Call& call, OnEnd on_end);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace headrace
