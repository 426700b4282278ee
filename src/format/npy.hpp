// NumPy's .npy header: bytes in, a checked description out.
#pragma once

#include <cstdint>
#include <string_view>

#include "front.hpp"

namespace headrace {

struct NpyArray {
  TensorInfo info;
  std::uint64_t data_start = 0;
};

bool looks_like_npy(std::string_view start);

/// `start` is the file up to sniff_size. Throws unless it holds one little-endian, row-major array
/// of numbers, and no more.
NpyArray parse_npy(std::string_view start, const ReadExtent& read, std::uint64_t file_size,
                   std::string_view file);

}  // namespace headrace
