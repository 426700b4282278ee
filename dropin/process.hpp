#pragma once

#include <atomic>

#include "blocking_pool.hpp"
#include "buffers.hpp"
#include "files.hpp"
#include "headrace/engine.hpp"
#include "parameters.hpp"
#include "recorder.hpp"
#include "reopened_files.hpp"
#include "session.hpp"
#include "statistics.hpp"

namespace headrace::dropin {

/// All that the drop-in keeps. It is never destroyed, and a forked child starts afresh.
struct Process {
  /// NVIDIA's functions, where this node may have a direct path. Its driver may not be open.
  const cufile::Calls* nvidia() {
    return session.node_refusal() ? nullptr : &session.library().calls();
  }
  /// The same, with its driver open if `is_open`; or null if that fails.
  const cufile::Calls* nvidia_as_opened();
  /// Throws if the program allows only DMA, and NVIDIA's driver does not open.
  void check_compat_mode();

  cufile::Session session{resolve({})};
  Engine engine{Options{.direct = false}};
  Parameters parameters;
  Statistics statistics{parameters.stats_level()};
  Recorder recorder;
  ReopenedFiles reopened;
  Files files;
  Buffers buffers;
  /// Runs the entries of batches, and the storage half of stream calls.
  BlockingPool pool{"headrace-dropin", 64};
  std::atomic<long> opens = 0;
  /// The driver, as the program sees it. Registering a file opens it too.
  std::atomic<bool> is_open = false;
};

Process& process();

}  // namespace headrace::dropin
