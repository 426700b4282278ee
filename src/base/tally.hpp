#pragma once

#include <array>
#include <map>
#include <mutex>
#include <vector>

#include "arena.hpp"
#include "clock.hpp"
#include "headrace/report.hpp"
#include "headrace/tensor.hpp"
#include "refusal.hpp"

namespace headrace {

inline constexpr std::size_t route_count = static_cast<std::size_t>(Route::remote) + 1;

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
  Arena<64> arena_;
  std::pmr::vector<DeviceId> devices_{arena_.get()};
  std::pmr::vector<SharedReason> not_direct_{arena_.get()};
  std::pmr::vector<SharedReason> fallbacks_{arena_.get()};
};

}  // namespace headrace
