#pragma once

#include <atomic>
#include <memory>

#include "process_id.hpp"

namespace headrace {

/// A T that a forked child does not inherit. The parent's holds threads and locks that do not
/// exist in the child, so the child abandons it and makes its own.
template <class T>
class PerProcess {
 public:
  PerProcess() = default;
  PerProcess(const PerProcess&) = delete;
  PerProcess& operator=(const PerProcess&) = delete;
  ~PerProcess() {
    Owned* owned = owned_.load();
    if (owned->process == process_id()) delete owned;
  }

  T& get() {
    Owned* owned = owned_.load();
    if (owned->process == process_id()) return owned->value;
    auto fresh = std::make_unique<Owned>();
    if (owned_.compare_exchange_strong(owned, fresh.get())) owned = fresh.release();
    return owned->value;
  }

 private:
  struct Owned {
    pid_t process = process_id();
    T value;
  };
  std::atomic<Owned*> owned_{new Owned};
};

}  // namespace headrace
