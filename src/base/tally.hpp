#pragma once

#include <mutex>
#include <vector>

#include "clock.hpp"
#include "headrace/report.hpp"
#include "headrace/tensor.hpp"
#include "refusal.hpp"

namespace headrace {

/// Gathers one job's report from all of its transfers and threads. Its clocks start with it.
class Tally {
 public:
  enum class Clocks : std::uint8_t {
    until_report,
    until_idle,  ///< For a job that may end long before it is asked for its report.
    /// The same without CPU time, which takes longer to read than a small transfer takes.
    wall_until_idle,
  };

  explicit Tally(Clocks clocks = Clocks::until_report);

  void count(Route route, std::uint64_t bytes, std::uint64_t storage_bytes);
  void decoded(const std::string& place, std::uint64_t bytes);
  void verified(bool is_verified);
  void used(DeviceId device, unsigned threads);
  /// Of several reasons with one code, the first is kept. These give the code, which lasts as long
  /// as the tally.
  std::string_view not_direct(const Reason& reason);
  std::string_view not_direct(SharedReason reason);
  void fallback(const Reason& reason);

  /// Says that a transfer has nothing left to do, for now.
  void fell_idle();

  std::uint64_t bytes() const;
  Report report() const;

 private:
  void read_clocks(Report& report) const;

  const Clocks clocks_;
  const Clock::time_point start_;
  const double cpu_start_;
  mutable std::mutex mutex_;
  Report report_;  // without what the next three hold
  std::vector<DeviceId> devices_;
  std::vector<SharedReason> not_direct_;
  std::vector<SharedReason> fallbacks_;
};

}  // namespace headrace
