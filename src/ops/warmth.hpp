#pragma once

#include <atomic>

#include "store.hpp"

namespace headrace {

/// Whether a file seems to be in the page cache as a whole. Asking that of one range takes as long
/// as reading a page, so small reads go by this. Any thread may use it.
///
/// The pages beside a read would not tell, since reading through the cache brings those in.
class Warmth {
 public:
  /// Samples the file now and then.
  bool is_warm(Store& store, std::uint64_t size) {
    if (size == 0 || store.remote() != nullptr) return false;
    if (++calls_ % interval == 0) is_warm_ = store.is_cached({0, size});
    return is_warm_;
  }

 private:
  static constexpr unsigned interval = 64;
  std::atomic<unsigned> calls_ = 0;
  std::atomic<bool> is_warm_ = false;
};

}  // namespace headrace
