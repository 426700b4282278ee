// The file through which a program's processes tell `headrace run` what they transferred.
//
// It starts with a RunRecord, which each process maps and adds to, so that a crash loses nothing.
// Reasons are appended after it, as one JSON array per line.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "headrace/report.hpp"
#include "headrace/tensor.hpp"
#include "telemetry/hooks.hpp"
#include "util/extent.hpp"
#include "util/fork.hpp"
#include "util/handles.hpp"

namespace headrace::telemetry {

/// dropin/sitecustomize.py names this variable too.
inline constexpr const char* record_variable = "HEADRACE_RUN_RECORD_FILE";

struct RunRecord {
  using Count = std::atomic<std::uint64_t>;
  std::array<Count, 16> routes;  ///< Bytes, indexed by Route.
  std::array<Count, 2> bytes;    ///< Bytes read from files, and bytes written to files.
  Count storage_bytes;
  Count devices;  ///< Bit 0 is the host, and bit N + 1 is GPU N.

  std::array<Count, hook_names.size()> served;  ///< Bytes.
  Count served_nanoseconds;
  std::array<Count, unserved_reasons.size()> unserved;  ///< Bytes.
  std::array<Count, unserved_reasons.size()> unserved_calls;
};

/// Adds transfers and reasons to the RunRecord of `headrace run`. Does nothing outside that
/// command. Thread-safe.
class Recorder {
 public:
  /// It is never destroyed.
  static Recorder& shared();

  /// Null outside `headrace run`.
  RunRecord* record() const { return reinterpret_cast<RunRecord*>(record_.bytes().data()); }
  /// Adds a report's routes and fallbacks. `direction` is unset for a copy within memory.
  void add(std::optional<Direction> direction, DeviceId device, const Report& report);
  void not_direct(const Reason& reason) { note("not_direct", reason); }

 private:
  struct Noted {
    std::mutex mutex;
    std::set<std::string> codes;
  };

  Recorder();
  void note(const char* list, const Reason& reason);

  std::string path_;
  Mapping record_;
  PerProcess<Noted> noted_;
};

}  // namespace headrace::telemetry
