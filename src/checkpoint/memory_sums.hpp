// Checksums of tensors where they lie, in host or GPU memory.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device/device.hpp"
#include "headrace/save.hpp"

namespace headrace::checkpoint {

/// Sums ranges of one device's memory, as the next work on a caller's stream.
class MemorySums {
 public:
  /// A GPU computes this many bytes in one block of threads, and 256 blocks in one launch.
  static constexpr std::uint64_t segment_size = 2 * MiB;

  MemorySums(device::Device& device, std::span<const std::span<std::byte>> ranges, Stream stream);
  MemorySums(const MemorySums&) = delete;
  MemorySums& operator=(const MemorySums&) = delete;
  ~MemorySums();

  /// Waits for the stream, and returns the CRC remainder of each range.
  std::vector<std::uint32_t> wait();

 private:
  const std::size_t count_;
  std::vector<device::Segment> segments_;
  std::unique_ptr<device::Fence> fence_;
};

/// A checksum of each tensor's layout, and of the memory from its lowest to its highest element.
/// It waits for the work on the options' stream. `gpus` are those of the tensors, and any others
/// whose streams may still be writing the tensors that are in pinned memory.
std::map<std::string, std::uint32_t> fingerprints_of(const std::map<std::string, Tensor>& tensors,
                                                     std::span<const int> gpus,
                                                     const SaveOptions& options);

}  // namespace headrace::checkpoint
