// What every engine of this process has done. See docs/telemetry.md.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "headrace/report.hpp"

namespace headrace {

struct Histogram {
  std::vector<double> bounds;
  /// `counts[i]` values were over `bounds[i - 1]` and at most `bounds[i]`. The last count is of the
  /// values over every bound.
  std::vector<std::uint64_t> counts;
  double sum = 0;
};

/// The traffic between one mount and one device, in one direction, by one route.
struct Traffic {
  std::string device;
  std::string mount;
  std::string direction;  ///< "read" or "write".
  Route route = Route::cached;

  std::uint64_t bytes = 0;
  std::uint64_t storage_bytes = 0;
  std::uint64_t operations = 0;                     ///< Reads or writes of storage.
  std::map<std::string, std::uint64_t> not_direct;  ///< Bytes, by the code of the reason.
  Histogram storage_latency;                        ///< Of each chunk, in seconds.
  Histogram device_latency;
  Histogram queue_depth;  ///< The chunks in flight on its queue as each one started.
};

/// The slots of the engines that now exist, for one device, in bytes.
struct PoolUse {
  std::string device;
  std::uint64_t capacity = 0;
  std::uint64_t used = 0;
  std::uint64_t peak = 0;
};

/// Counts since the process started, or was forked.
struct Stats {
  std::uint64_t bytes = 0;
  std::uint64_t operations = 0;
  std::map<Route, std::uint64_t> routes;            ///< Sums to `bytes`.
  std::map<std::string, std::uint64_t> devices;     ///< Sums to `bytes`.
  std::map<std::string, std::uint64_t> not_direct;  ///< Bytes, by the code of the reason.
  double not_direct_share = 0;
  std::vector<Traffic> traffic;

  std::map<std::string, std::uint64_t> retries;  ///< By cause.
  std::map<std::string, std::uint64_t> errors;   ///< Transfers that failed, by kind.
  std::vector<PoolUse> pools;
  double user_seconds = 0;  ///< CPU time of Headrace's own threads.
  double system_seconds = 0;
  double caller_wait_seconds = 0;  ///< The time that threads waited for reads.
  /// The share of `caller_wait_seconds` in which the caller's GPU stream had ended all the work
  /// that preceded the read.
  double stream_wait_seconds = 0;

  // What the hooks of Python's `headrace.enable()` did.
  std::map<std::string, std::uint64_t> served;          ///< Bytes, by hook.
  std::map<std::string, std::uint64_t> unserved;        ///< Bytes left to the originals, by reason.
  std::map<std::string, std::uint64_t> unserved_calls;  ///< By reason.

  std::vector<Reason> diagnoses;

  /// One JSON object, in ASCII, with the members' names as keys.
  std::string to_json() const;
  /// In Prometheus's text format.
  std::string to_prometheus() const;
};

/// Collects the counters. Any thread may call it, even while transfers run.
Stats stats();

}  // namespace headrace
