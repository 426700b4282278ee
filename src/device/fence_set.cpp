#include "device/fence_set.hpp"

#include "util/cancel.hpp"

namespace headrace::device {

FenceSet::~FenceSet() {
  while (!fences_.empty()) {
    try {
      wait();
    } catch (...) {  // NOLINT(bugprone-empty-catch): nobody wants the results any more
    }
  }
}

void FenceSet::add(std::unique_ptr<Fence> fence) {
  if (fence) fences_.push_back(std::move(fence));
}

void FenceSet::wait() {
  const auto scope = CancelScope::uninterruptible();
  while (!fences_.empty()) {
    const auto fence = std::move(fences_.back());
    fences_.pop_back();
    fence->wait();
  }
}

}  // namespace headrace::device
