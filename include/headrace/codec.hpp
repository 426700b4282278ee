#pragma once

#include <cstdint>
#include <string_view>

namespace headrace {

/// How a packed file is compressed. All are lossless; docs/packing.md compares them.
enum class Codec : std::uint8_t {
  zstd,
  lz4,
  gdeflate,  ///< Cannot be written. `headrace pack --trust-gdeflate` converts stored files.
  ans,       ///< The only codec that runs on a GPU.
};

std::string_view to_string(Codec codec);
/// Throws if no codec has that name.
Codec parse_codec(std::string_view name);

}  // namespace headrace
