#pragma once

#include <initializer_list>

#include "extent.hpp"
#include "handles.hpp"

namespace headrace {

/// Maps the extent for reading, with each advice given before any page comes in.
/// If a step fails, the mapping is false and errno says why.
inline Mapping advised_view(int fd, Extent extent, std::initializer_list<int> advice) {
  // A readable mapping would be filled and locked at once in a process that has called mlockall.
  Mapping view(extent.size, PROT_NONE, MAP_SHARED, fd, extent.offset);
  std::byte* const start = view.bytes().data();
  if (!view || ::munlock(start, extent.size) != 0) return {};
  for (const int each : advice) {
    if (::madvise(start, extent.size, each) != 0) return {};
  }
  if (::mprotect(start, extent.size, PROT_READ) != 0) return {};
  return view;
}

}  // namespace headrace
