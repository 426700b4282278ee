#pragma once

#include <array>
#include <cstddef>
#include <memory_resource>

namespace headrace {

/// Memory for containers that are mostly tiny, so that a small transfer need not ask the heap. It
/// takes nothing back until it goes. Not thread-safe.
template <std::size_t Bytes>
class Arena {
 public:
  Arena() {}  // NOLINT(*-member-init, *-use-equals-default): the room is not worth clearing
  std::pmr::memory_resource* get() { return &resource_; }

 private:
  alignas(std::max_align_t) std::array<std::byte, Bytes> room_;
  std::pmr::monotonic_buffer_resource resource_{room_.data(), Bytes};
};

}  // namespace headrace
