#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "block_sums.hpp"
#include "clock.hpp"
#include "headrace/tensor.hpp"
#include "piece.hpp"
#include "sizing.hpp"
#include "system.hpp"

namespace headrace {

/// Marks the end of a copy.
class Fence {
 public:
  virtual ~Fence() = default;
  /// Sleeps until the copy no longer touches its source or targets. Throws if it failed.
  virtual void wait() = 0;
  /// After `wait`: when its copies and kernels ran, if the device times them.
  virtual std::vector<Span> phases() { return {}; }
};

/// Memory stays ready for DMA while this lives.
class Pin {
 public:
  virtual ~Pin() = default;
};

/// A file's bytes in a slot or a window.
struct Landing {
  std::span<std::byte> bytes;
  std::uint64_t offset = 0;  ///< In the file, of bytes[0].
  bool is_mapping = false;   ///< Then the CPU must not touch it: that can raise SIGBUS.
  bool on_device = false;    ///< Then it is the device's own memory.

  std::span<std::byte> between(std::uint64_t begin, std::uint64_t end) const {
    return bytes.subspan(begin - offset, end - begin);
  }
};

/// What one call to a device moves. The segments are filled in by the time that it has ended, and
/// must last until then.
struct Cargo {
  std::span<const Piece> pieces;
  std::span<Segment> segments;
};

/// Pieces to copy into memory that is on their device or pinned for it.
struct Capture {
  Landing landing;
  std::vector<Piece> pieces;
};

enum class Hurry : std::uint8_t {
  least,  ///< The delivery may be put off, to join a batch. Its source must be pinned.
  no,
  yes,  ///< The caller would wait for the copy itself, because waking a thread would take longer.
};

struct DeviceTraits {
  DeviceId id;
  std::optional<NumaNode> numa;
  Batching batching;
};

class DecodeLane;
struct Gather;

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
  /// Whether work on its streams can reach this host memory while the host goes on.
  virtual bool is_pinned(const void* /*address*/) { return false; }

  /// A cleared flag that this device's conversions can write. It must not outlive the device.
  virtual std::shared_ptr<OverflowFlag> make_overflow_flag() {
    return std::make_shared<OverflowFlag>();
  }

  /// Whether all the work queued on a caller's stream has ended.
  virtual bool is_idle(void* stream) = 0;
  /// Calls `ready`, from any thread, when the work now queued on the stream has ended or failed.
  /// It must not call the device.
  virtual void after(void* stream, std::function<void()> ready) = 0;
  /// Runs a call to another library with this device current.
  virtual void as_current(const std::function<void()>& call) { call(); }
  /// Makes its fences tell their phases, at some cost. Comes before any work.
  virtual void time_phases() {}

  /// Starts moving the pieces from `source` to their targets. Null means that it is done already.
  /// If it throws, nothing is left in flight.
  virtual std::unique_ptr<Fence> deliver(const Landing& source, const Cargo& cargo,
                                         Hurry hurry) = 0;
  /// The reverse, for pieces that lie end to end and convert nothing.
  virtual std::unique_ptr<Fence> collect(const Landing& target, const Cargo& cargo,
                                         Hurry hurry) = 0;
  /// Only the segments, of copies that lie in their targets.
  virtual std::unique_ptr<Fence> sum(const Cargo& cargo) = 0;
  /// Collects as the next work on a caller's stream, so that later work there may change the
  /// targets. The fence marks that place in the stream, even where there is nothing to collect.
  virtual std::unique_ptr<Fence> capture(std::span<const Capture> captures, void* stream) = 0;
  /// Gathers records as the next work on a caller's stream. The spans need not outlast the call.
  virtual std::unique_ptr<Fence> gather(std::span<const Gather> gathers, void* stream) = 0;

  /// Throws a Refusal where the device cannot decode frames itself. It outlives the lane.
  virtual std::unique_ptr<DecodeLane> open_decode_lane() = 0;
};

}  // namespace headrace
