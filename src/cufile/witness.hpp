#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "abi.hpp"
#include "direction.hpp"
#include "headrace/report.hpp"

namespace headrace::cufile {

/// Tells from cuFile's counters which way a call's bytes went. Thread-safe.
///
/// The counters are of operations, for the whole process. If during a call those for DMA moved and
/// that for POSIX did not, then every operation that ended meanwhile was DMA, and so was this one.
class Witness {
 public:
  explicit Witness(const Calls& calls) : calls_(calls) {}

  /// Makes the call, which says how many bytes it moved. Gives `direct`, `compat` or `unconfirmed`.
  Route watch(Direction direction, const std::function<std::uint64_t()>& call);

 private:
  void start_counting();
  void stop_counting();
  std::optional<PathCounts> count(Direction direction) const;

  const Calls& calls_;
  std::mutex mutex_;
  unsigned watching_ = 0;
  bool counting_ = false;
  bool has_started_ = false;
  int version_ = 0;
  int level_before_ = 0;
};

}  // namespace headrace::cufile
