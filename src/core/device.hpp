#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "headrace/report.hpp"
#include "headrace/tensor.hpp"
#include "piece.hpp"
#include "system.hpp"

namespace headrace {

/// Marks the end of a delivery.
class Fence {
 public:
  virtual ~Fence() = default;
  /// Sleeps until the delivery no longer touches its source or targets. Throws if it failed.
  virtual void wait() = 0;
};

/// Host memory stays pinned while this lives.
class Pin {
 public:
  virtual ~Pin() = default;
};

/// A file's bytes in host memory.
struct Landing {
  std::span<const std::byte> bytes;
  std::uint64_t offset = 0;  ///< In the file, of bytes[0].
  bool is_mapping = false;   ///< Then the CPU must not touch it: that can raise SIGBUS.

  std::span<const std::byte> between(std::uint64_t begin, std::uint64_t end) const {
    return bytes.subspan(begin - offset, end - begin);
  }
};

struct DeviceTraits {
  DeviceId id;
  std::optional<NumaNode> numa;
  std::vector<Reason> not_direct;  ///< Why storage cannot reach it by DMA.
};

/// Where tensors live. Any thread may call it.
class Device {
 public:
  virtual ~Device() = default;
  virtual const DeviceTraits& traits() const = 0;

  /// Throws std::bad_alloc when full. The region may outlive the device.
  virtual Region allocate(std::uint64_t bytes) = 0;
  virtual std::uint64_t free_bytes() = 0;

  /// Makes a slot or a mapping ready for DMA, or throws a Refusal. Null where there is no need.
  /// A slot works without it, more slowly; a mapping does not.
  virtual std::unique_ptr<Pin> pin(const Landing& memory) = 0;

  /// Later deliveries wait for the work now queued on the caller's stream.
  virtual void order_after(void* stream) = 0;

  /// Starts moving the pieces from `source` to their targets. Null means that it is done already.
  /// If it throws, nothing is left in flight.
  virtual std::unique_ptr<Fence> deliver(const Landing& source, std::span<const Piece> pieces) = 0;
};

}  // namespace headrace
