#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "headrace/report.hpp"
#include "storage/cufile/abi.hpp"
#include "util/extent.hpp"

namespace headrace::storage::cufile {

/// Tells from cuFile's counters which way a call's bytes went. Thread-safe.
///
/// cuFile counts the operations of the whole process. If the DMA counters rose during a call and
/// the POSIX counter did not, every operation that ended meanwhile was DMA, including this one.
class RouteVerifier {
 public:
  explicit RouteVerifier(const Calls& calls) : calls_(calls) {}

  /// Runs `call`, which returns the bytes that it moved. Returns direct, compat or unconfirmed.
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

}  // namespace headrace::storage::cufile
