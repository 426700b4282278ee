#pragma once

#include <memory>
#include <mutex>

#include "device/device.hpp"

namespace headrace::engine {

/// The memory in which one GPU decodes and encodes frames: the option `decode_gpu_budget` for each
/// of the two. Each is allocated on first use, and then kept, since freeing GPU memory waits for
/// all work on the GPU. Thread-safe.
class CodecScratch {
 public:
  CodecScratch(device::Device& device, std::uint64_t budget) : device_(device), budget_(budget) {}

  /// Whether the device is a GPU that may run the codec.
  bool is_enabled() const { return budget_ > 0 && !device_.traits().id.is_host(); }
  /// What `open_decoder` or `lease_for_encoding` may allocate.
  std::uint64_t size() const { return is_enabled() ? budget_ : 0; }

  /// Readies Device::decode, and returns the most plain bytes of one call. Throws RouteUnavailable
  /// if the CPU must decode instead.
  std::uint64_t open_decoder();
  /// The lease ends with its last owner, which must be before this object ends. Throws
  /// RouteUnavailable if the CPU must encode instead.
  std::shared_ptr<const Region> lease_for_encoding();

 private:
  Region allocate() const;

  device::Device& device_;
  const std::uint64_t budget_;
  std::mutex mutex_;
  bool is_decoder_open_ = false;
  Region idle_;  // for the next encoder
};

}  // namespace headrace::engine
