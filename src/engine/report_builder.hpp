#pragma once

#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "headrace/report.hpp"
#include "headrace/tensor.hpp"
#include "util/clock.hpp"
#include "util/reason.hpp"

namespace headrace::engine {

inline constexpr std::size_t route_count = static_cast<std::size_t>(Route::remote) + 1;

/// What CachePolicy has found out, which all the transfers of one job share.
struct CacheFindings {
  std::mutex mutex;
  std::optional<bool> fits;
  std::optional<double> drive_rate;  ///< In bytes a second.
};

/// Builds one job's report from all of its transfers. Thread-safe. The clocks start at
/// construction.
class ReportBuilder {
 public:
  /// When the report's `seconds` and `cpu_seconds` stop.
  enum class Clocks : std::uint8_t {
    until_report,
    until_idle,  ///< For a job that may end long before it is asked for its report.
    /// Like `until_idle` without the CPU time, which takes longer to read than a small transfer
    /// takes.
    wall_until_idle,
  };

  explicit ReportBuilder(Clocks clocks = Clocks::until_report);

  void count(Route route, std::uint64_t bytes, std::uint64_t storage_bytes);
  void decoded(const std::string& place, std::uint64_t bytes);
  void verified(bool is_verified);
  void add_device(DeviceId device, unsigned threads);
  /// Of several reasons with one code, only the first is kept. `not_direct` returns the code, which
  /// lives as long as the builder.
  std::string_view not_direct(const Reason& reason);
  std::string_view not_direct(SharedReason reason);
  void fallback(const Reason& reason);
  void page_cache(const Reason& reason);
  CacheFindings& cache_findings() { return cache_findings_; }

  /// Records that a transfer has no open chunks for now. See Clocks.
  void mark_idle();

  std::uint64_t bytes() const;
  Report report() const;

 private:
  struct Times {
    double seconds = 0;
    double cpu_seconds = 0;
  };

  Times read_clocks() const;

  const Clocks clocks_;
  const Clock::time_point start_;
  const double cpu_start_;
  mutable std::mutex mutex_;
  std::optional<Times> until_idle_;
  std::array<std::uint64_t, route_count> routes_{};
  std::uint64_t bytes_ = 0;
  std::uint64_t storage_bytes_ = 0;
  unsigned threads_ = 0;
  bool is_verified_ = false;
  std::map<std::string, std::uint64_t> decoded_;
  std::vector<DeviceId> devices_;
  std::vector<SharedReason> not_direct_;
  std::vector<SharedReason> fallbacks_;
  std::vector<SharedReason> page_cache_;
  CacheFindings cache_findings_;
};

}  // namespace headrace::engine
