// The drop-in's state for one process. The drop-in implements cuFile's C interface: it passes calls
// to NVIDIA's library where DMA may work, and serves the others with Headrace's engine.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <mutex>
#include <string>

#include "headrace/engine.hpp"
#include "registry.hpp"
#include "reopened_files.hpp"
#include "statistics.hpp"
#include "storage/cufile/session.hpp"
#include "telemetry/run_record.hpp"
#include "util/threads.hpp"

namespace headrace::dropin {

/// cuFile's parameters, indexed by the values of its enumerations. They start from cufile.json.
/// Only allow_compat_mode and the statistics level affect the drop-in. Thread-safe.
struct Parameters {
  Parameters();
  bool allows_compat() const { return flags[1]; }
  int stats_level() const { return static_cast<int>(numbers[0]); }

  std::array<std::atomic<std::size_t>, 12> numbers{};
  std::array<std::atomic<bool>, 12> flags{};
  std::mutex texts_mutex;
  std::array<std::string, 3> texts;
};

/// All of the drop-in's state. It is never destroyed, and a forked child gets a new one.
struct Process {
  /// NVIDIA's functions, or null if this node has no direct path. The driver may not be open yet.
  const Calls* nvidia() { return session.node_refusal() ? nullptr : &session.library().calls(); }
  /// Like `nvidia`, but first opens NVIDIA's driver if `is_open`. Null if that fails.
  const Calls* nvidia_as_opened();
  /// Throws if the program allows only DMA, and NVIDIA's driver does not open.
  void check_compat_mode();

  Session session{node::resolve_settings({})};
  Engine engine{Options{.direct = false}};
  Parameters parameters;
  Statistics statistics{parameters.stats_level()};
  telemetry::Recorder& recorder = telemetry::Recorder::shared();
  ReopenedFiles reopened;
  FileRegistry files;
  BufferRegistry buffers;
  /// Runs batch entries.
  BlockingPool pool{"headrace-dropin", 64};
  std::atomic<long> opens = 0;
  /// Whether the driver is open as the program sees it. Registering a file also opens it.
  std::atomic<bool> is_open = false;
};

Process& process();

}  // namespace headrace::dropin
