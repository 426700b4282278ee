#pragma once

#include <memory>
#include <vector>

#include "device/device.hpp"

namespace headrace::device {

/// Fences that are waited for at the latest when the set is destroyed.
class FenceSet final : public Fence {
 public:
  FenceSet() = default;
  FenceSet(const FenceSet&) = delete;
  FenceSet& operator=(const FenceSet&) = delete;
  ~FenceSet() override;

  void add(std::unique_ptr<Fence> fence);
  /// Cannot be cancelled, since memory must not be freed during its copy.
  void wait() override;

 private:
  std::vector<std::unique_ptr<Fence>> fences_;
};

}  // namespace headrace::device
