#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace headrace {

enum class Way : std::uint8_t { usual, other };

/// Learns which of two ways costs less at present. Thread-safe: a race loses only a sample.
class CheaperWay {
 public:
  /// The cheaper way, and now and then the dearer, whose cost may have changed.
  Way choose() {
    const bool tries_dearer = ++turns_ % turns_per_trial == 0;
    return (other_cost_ < usual_cost_) != tries_dearer ? Way::other : Way::usual;
  }

  void record(Way way, double cost) {
    std::atomic<double>& mean = way == Way::usual ? usual_cost_ : other_cost_;
    const double before = mean;
    // A thread that lost its core says little about its way.
    mean = before == 0 ? cost : before + (std::min(cost, 2 * before) - before) / 4;
  }

 private:
  static constexpr unsigned turns_per_trial = 32;

  std::atomic<unsigned> turns_ = 0;
  // Zero at first, so that each way is tried.
  std::atomic<double> usual_cost_ = 0;
  std::atomic<double> other_cost_ = 0;
};

}  // namespace headrace
