#pragma once

#include <chrono>
#include <mutex>
#include <vector>

#include "headrace/report.hpp"

namespace headrace {

/// Gathers one job's report from all of its transfers and threads. Its clocks start with it.
class Tally {
 public:
  Tally();

  void count(Route route, std::uint64_t bytes, std::uint64_t storage_bytes);
  void used(const std::string& device, unsigned threads);
  /// Of several reasons with one code, the first is kept.
  void not_direct(const Reason& reason);
  void fallback(const Reason& reason);

  std::uint64_t bytes() const;
  Report report() const;

 private:
  const std::chrono::steady_clock::time_point start_;
  const double cpu_start_;
  mutable std::mutex mutex_;
  Report report_;
  std::vector<std::string> devices_;
};

}  // namespace headrace
