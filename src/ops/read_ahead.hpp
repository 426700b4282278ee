#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "fill.hpp"

namespace headrace {

/// Notices that whole tensors are being asked for in name order or in file order, and starts the
/// next ones early. What it holds is within a budget, and never more than the run has consumed,
/// so a caller that stops or skips wastes little. Thread-safe.
class ReadAhead {
 public:
  /// Starts a fill of these whole tensors.
  using Start = std::function<std::shared_ptr<Fill>(std::span<const std::size_t> tensors, Stream)>;

  struct Claim {
    std::shared_ptr<Fill> fill;
    std::size_t part = 0;
    bool was_early = false;
  };

  /// `sizes` are the bytes that each tensor takes once it is loaded. `held` counts against the
  /// budget for all who share it.
  ReadAhead(const Model& model, std::vector<std::uint64_t> sizes, std::uint64_t budget,
            std::atomic<std::uint64_t>& held, Start start);
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;
  ~ReadAhead() { forget_run(); }

  /// The tensor's fill, which is started now unless it was started early.
  Claim claim(std::size_t tensor, Stream stream);

 private:
  struct Order {
    std::vector<std::size_t> tensors;
    std::vector<std::size_t> positions;  // the inverse
  };

  void follow(std::size_t tensor, Stream stream);
  void top_up();
  bool reserve(std::uint64_t bytes);
  void forget_run();

  const std::vector<std::uint64_t> sizes_;
  const std::uint64_t budget_;
  std::atomic<std::uint64_t>& held_;
  const Start start_;
  std::array<Order, 2> orders_;

  std::mutex mutex_;
  std::optional<std::size_t> last_;
  Stream stream_ = nullptr;
  const Order* order_ = nullptr;  // that the run follows
  std::size_t frontier_ = 0;      // the first position in it that has not started
  std::size_t run_length_ = 0;
  std::uint64_t run_bytes_ = 0;
  std::map<std::size_t, Claim> early_;
  std::uint64_t early_bytes_ = 0;
};

}  // namespace headrace
