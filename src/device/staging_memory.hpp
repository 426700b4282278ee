// The memory that bytes pass through between storage and a device. A *slot* is one buffer of it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "device/device.hpp"
#include "node/settings.hpp"
#include "node/system.hpp"
#include "util/handles.hpp"

namespace headrace::device {

/// Host memory that is aligned and advised for DMA. It takes no pages until it is touched, and a
/// forked child does not inherit it. `bytes()` is empty if it could not be reserved.
class StagingMemory {
 public:
  StagingMemory() = default;
  StagingMemory(std::uint64_t size, const std::optional<node::NumaNode>& numa);

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  Mapping mapping_;
  std::span<std::byte> bytes_;
};

/// A small pinned budget shrinks the slots, so that it holds at least this many.
inline constexpr unsigned min_slots = 8;

/// The bytes in a slot. A device may keep two slots' worth of scratch.
std::uint64_t slot_size(const node::Settings& settings);

/// Allocates device memory that starts on a boundary of the GPU's 64 KiB pages, as DMA needs.
Region allocate_for_dma(Device& device, std::uint64_t bytes);

}  // namespace headrace::device
