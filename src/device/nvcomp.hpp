// The batched decompressors of NVIDIA's nvCOMP 5 and 6, which is opened if it is there.
#pragma once

#include <cstddef>

#include "headrace/codec.hpp"

namespace headrace::device::nvcomp {

/// Arrays of `count` entries, all on the GPU.
struct Batch {
  const std::byte* const* inputs = nullptr;
  const std::size_t* input_sizes = nullptr;
  std::byte* const* outputs = nullptr;
  const std::size_t* output_sizes = nullptr;
  std::size_t* sizes_made = nullptr;
  int* statuses = nullptr;  ///< 0 is success.
  std::size_t count = 0;
};

/// Loads the library. Every function here throws RouteUnavailable if it is missing or fails.
void require();
/// The temporary memory for `planes` planes that decompress to `bytes` in all.
std::size_t temporary_size(Codec codec, std::size_t planes, std::size_t bytes, void* stream);
/// Queues the work on a stream of the current GPU. Every buffer starts on `frame_alignment`.
void decompress(Codec codec, const Batch& batch, std::byte* temporary, std::size_t size,
                void* stream);

/// Throws RouteUnavailable unless the status is success.
void check(int status);

}  // namespace headrace::device::nvcomp
