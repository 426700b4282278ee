// SaveTensor: a tensor to save, described as the pieces of memory that the pipeline reads.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "device/device.hpp"
#include "headrace/load.hpp"

namespace headrace::checkpoint {

/// A frame of the codec `ans` that a snapshot holds in host memory.
struct EncodedFrame {
  codec::FrameEntry entry;
  std::uint32_t plain_crc = 0;
  std::byte* stored = nullptr;
};

struct SaveTensor {
  TensorInfo info;
  DeviceId device;
  /// With offsets as if the tensor began the file. An empty tensor has none.
  std::vector<device::Piece> pieces;
  std::shared_ptr<void> owner;
  bool is_source = true;  ///< The pieces are the caller's own memory, and not a snapshot's.
  /// All of the tensor, in place of `pieces`, if a snapshot holds it encoded. `owner` owns it.
  std::span<const EncodedFrame> encoded;
  std::size_t stage = 0;  ///< The stage of its snapshot by which the copy has ended.
};

/// Describes the tensors, in name order. Throws for a tensor that cannot be saved.
std::vector<SaveTensor> save_tensors_of(const std::map<std::string, Tensor>& tensors,
                                        Stream stream);

/// Whether any tensor is in pinned host memory, which this GPU could still be writing.
bool has_pinned(const std::vector<SaveTensor>& tensors, device::Device& gpu);
std::uint64_t bytes_of(const std::vector<SaveTensor>& tensors);
/// The tensors' devices, as a report's `device` lists them.
std::string devices_of(const std::vector<SaveTensor>& tensors);

}  // namespace headrace::checkpoint
