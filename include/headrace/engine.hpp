#pragma once

#include <memory>

#include "headrace/options.hpp"

namespace headrace {

class Runtime;

/// Threads and a bounded pool of pinned memory, started on first use and kept for later jobs.
///
/// Copies share one engine, which ends with the last copy or job that uses it. Any number of
/// threads may use it at once. In a forked child it starts afresh, for host memory only if the
/// parent had used CUDA. An engine that has used a GPU must not end in a static destructor.
class Engine {
 public:
  explicit Engine(const Options& options = {});
  /// The engine of jobs that name none. It lasts as long as the process.
  static Engine shared();

 private:
  friend class Runtime;
  explicit Engine(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}

  std::shared_ptr<Runtime> runtime_;
};

}  // namespace headrace
