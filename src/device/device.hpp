// Device: the interface to the memory where tensors live, which is the host's or one GPU's. To
// *deliver* is to copy from a buffer of file bytes to the pieces' targets, and to *collect* is the
// reverse. To *pin* is to page-lock host memory for DMA.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>

#include "device/block_sums.hpp"
#include "device/coded_frames.hpp"
#include "device/piece.hpp"
#include "headrace/tensor.hpp"
#include "node/system.hpp"
#include "util/clock.hpp"

namespace headrace::device {

/// Marks the end of an asynchronous copy.
class Fence {
 public:
  virtual ~Fence() = default;
  /// Sleeps until the copy no longer touches its source or targets. Throws if it failed.
  virtual void wait() = 0;
  /// After `wait`: when the copies and kernels ran, if the device times them.
  virtual std::vector<Span> phases() { return {}; }
};

/// Keeps memory ready for DMA while it lives.
class Pin {
 public:
  virtual ~Pin() = default;
};

/// A range of a file's bytes in memory: in a slot, or in a mapped window.
struct BufferView {
  std::span<std::byte> bytes;
  std::uint64_t offset = 0;  ///< The file offset of bytes[0].
  bool is_mapping = false;   ///< The CPU must not touch a mapping: that can raise SIGBUS.
  bool on_device = false;    ///< The bytes are in the device's own memory.

  std::span<std::byte> between(std::uint64_t begin, std::uint64_t end) const {
    return bytes.subspan(begin - offset, end - begin);
  }
};

/// The pieces that one call to a device moves, and the checksums to compute on the way. The device
/// fills in the segments by the time that the copy ends, and they must live until then.
struct CopyList {
  std::span<const Piece> pieces;
  std::span<Segment> segments;
};

/// Pieces to collect into a snapshot. The destination is on their device, or pinned for it.
struct Capture {
  BufferView destination;
  std::vector<Piece> pieces;
};

enum class CopyMode : std::uint8_t {
  batched,  ///< May be deferred, to join a batch. The source must be pinned.
  async,
  blocking,  ///< The device may wait for the copy, to save waking another thread.
};

/// The small copies that a device can send as one batch, at the rate of a large copy.
struct Batching {
  std::uint64_t size = 0;  ///< Of each copy. 0 if the device makes no batches.
  unsigned count = 0;
};

struct DeviceTraits {
  DeviceId id;
  std::optional<node::NumaNode> numa;
  Batching batching;
};

struct Gather;

/// Thread-safe.
class Device {
 public:
  virtual ~Device() = default;
  virtual const DeviceTraits& traits() const = 0;

  /// Throws std::bad_alloc when full. The region may outlive the device.
  virtual Region allocate(std::uint64_t bytes) = 0;
  virtual std::uint64_t free_bytes() = 0;

  /// Pins a slot or a mapping, or throws RouteUnavailable. Null if the device needs no pinning. An
  /// unpinned slot still works, more slowly; an unpinned mapping does not.
  virtual std::unique_ptr<Pin> pin(const BufferView& memory) = 0;
  /// Whether this host memory is pinned, so that work on a stream can use it asynchronously.
  virtual bool is_pinned(const void* /*address*/) { return false; }

  /// A cleared flag that this device's conversions can write. It must not outlive the device.
  virtual std::shared_ptr<OverflowFlag> make_overflow_flag() {
    return std::make_shared<OverflowFlag>();
  }

  /// Whether all the work queued on a caller's stream has ended.
  virtual bool is_idle(void* stream) = 0;
  /// Calls `ready`, on any thread, when the work now queued on the stream has ended or failed.
  /// `ready` must not call the device.
  virtual void after(void* stream, std::function<void()> ready) = 0;
  /// Runs a call to another library with this device current.
  virtual void as_current(const std::function<void()>& call) { call(); }
  /// Makes fences time their phases, at some cost. Must be called before any work.
  virtual void time_phases() {}

  /// Starts copying the pieces from `source` to their targets. A null fence means that the copy has
  /// ended. If this throws, nothing is left in flight.
  virtual std::unique_ptr<Fence> deliver(const BufferView& source, const CopyList& list,
                                         CopyMode mode) = 0;
  /// The reverse of `deliver`, for pieces that lie end to end in the file and convert nothing.
  virtual std::unique_ptr<Fence> collect(const BufferView& target, const CopyList& list,
                                         CopyMode mode) = 0;
  /// Computes only the segments' checksums, for plain copies whose bytes are in their targets
  /// already.
  virtual std::unique_ptr<Fence> sum(const CopyList& list) = 0;
  /// Like `sum`, but as the next work on a caller's stream. A segment may have any size.
  virtual std::unique_ptr<Fence> sum_on_stream(const CopyList& list, void* /*stream*/) {
    return sum(list);
  }
  /// Collects as the next work on a caller's stream, so that later work on the stream may change
  /// the tensors. The fence marks that place in the stream, even if there is nothing to collect.
  virtual std::unique_ptr<Fence> capture(std::span<const Capture> captures, void* stream) = 0;
  /// Gathers records as the next work on a caller's stream. The spans need not outlast the call.
  virtual std::unique_ptr<Fence> gather(std::span<const Gather> gathers, void* stream) = 0;

  /// Only a GPU has these three. This one gives `decode` its scratch, once, before the first call.
  virtual void open_decoder(const Region& /*scratch*/) { no_codec(); }
  /// Like `deliver`, from the plain form of frames of the codec `ans`. `stored` is exactly those
  /// frames. Whatever they hold, only the pieces' targets are written; the caller checks the
  /// verdicts.
  virtual std::unique_ptr<Fence> decode(const BufferView& /*stored*/, const FrameList& /*frames*/,
                                        const CopyList& /*list*/, CopyMode /*mode*/) {
    no_codec();
  }
  /// Collects pieces that cover the frames, and encodes them with the codec `ans`.
  virtual std::unique_ptr<Fence> encode(const EncodeBuffers& /*buffers*/,
                                        const FrameList& /*frames*/, const CopyList& /*list*/) {
    no_codec();
  }

 private:
  [[noreturn]] static void no_codec() { throw std::logic_error("the host codes no frames"); }
};

}  // namespace headrace::device
