// Encoding a GPU's tensors with the codec `ans` on that GPU, so that only the packed bytes cross
// the link.
#pragma once

#include <functional>
#include <vector>

#include "codec/framing.hpp"
#include "engine/piece_iterator.hpp"
#include "engine/pipeline.hpp"

namespace headrace::checkpoint {

/// Neighbouring frames that a GPU has encoded.
struct EncodedBatch {
  std::size_t first = 0;  ///< The number of frames[0].
  std::span<const device::CodedFrame> frames;
  std::uint64_t plain_size = 0;
  std::span<std::byte> stored;  ///< The frames, end to end, in the GPU's memory.
};

class GpuEncoder {
 public:
  /// Starts moving a batch's stored bytes, and returns a fence that ends before it is destroyed.
  /// Null stops the encoding.
  using Take = std::function<std::unique_ptr<device::Fence>(const EncodedBatch&)>;

  /// Null if the CPU must encode for this pipeline's device. The report then has the reason, unless
  /// the device is the host, or the options say so.
  static std::unique_ptr<GpuEncoder> open(engine::Pipeline& pipeline,
                                          engine::ReportBuilder& report_builder);

  GpuEncoder(device::Device& device, std::shared_ptr<const Region> scratch)
      : device_(device), scratch_(std::move(scratch)) {}

  /// Encodes the frames [first, end), after the work now queued on the stream. `pieces` must be at
  /// the first frame, and cover them all. Each batch goes to `take`, in order, while the next ones
  /// are encoded. It can be cancelled, and nothing is in flight when it returns or throws.
  void run(const codec::Framing& framing, std::size_t first, std::size_t end,
           engine::PieceIterator& pieces, std::optional<Stream> stream, const Take& take);

 private:
  void wait_for_stream(Stream stream);

  device::Device& device_;
  const std::shared_ptr<const Region> scratch_;
};

}  // namespace headrace::checkpoint
