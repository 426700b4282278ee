#pragma once

#include <functional>
#include <memory>

#include "store.hpp"

namespace headrace {

/// How a snapshot that has been closed is reached again.
struct WayBack {
  /// Throws unless the name still leads to the same bytes.
  std::function<std::unique_ptr<Store>()> open;
  /// The same, without opening it.
  std::function<void()> check;
};

/// A snapshot that is open only while it is among the few that the process used last, so that there
/// may be more of them than descriptors. A call waits while all of those few are in use.
std::unique_ptr<Store> make_intermittent(StoreTraits traits, WayBack way_back);

}  // namespace headrace
