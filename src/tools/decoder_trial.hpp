// Timing the real decoder, for the predictions of `headrace pack --estimate` and `headrace bench`.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "headrace/codec.hpp"

namespace headrace::engine {
class Pipeline;
}

namespace headrace::tools {

/// The plain bytes of one frame, which stand for `weight` bytes of a model.
struct FrameSample {
  unsigned planes = 1;
  std::uint64_t weight = 0;
  std::vector<std::byte> bytes;
};

/// Rates are in delivered bytes a second, from storage that is as fast as host memory.
struct DecoderTrial {
  double ratio = 1;  ///< The packed size divided by the original size.
  double packed_rate = 0;
  double plain_rate = 0;  ///< With no decoding.
  bool is_on_gpu = false;

  /// The rate of a packed load from storage that gives a plain load `storage_rate`.
  double predict(double storage_rate) const { return std::min(storage_rate / ratio, packed_rate); }
};

/// Packs the samples, in proportion to their weights, into a file in memory of the model's size or
/// at most 256 MiB, and loads that to the pipeline's device.
DecoderTrial try_decoder(engine::Pipeline& pipeline, Codec codec,
                         std::span<const FrameSample> samples);

/// One sample of BF16 weights from a normal distribution, which stands for `weight` bytes.
FrameSample sample_of_weights(std::uint64_t weight);

}  // namespace headrace::tools
