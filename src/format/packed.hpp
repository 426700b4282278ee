// The front of a packed file: a preamble, the original's header, and the index of the frames.
#pragma once

#include "front.hpp"

namespace headrace {

bool looks_packed(std::string_view start);

Front parse_packed_front(std::string_view start, const ReadExtent& read, std::uint64_t file_size,
                         std::string_view file, const Poll& poll);

/// Where the first frame is stored. That is known before any is coded.
std::uint64_t packed_front_size(const Framing& framing);

/// `header` is the original file, up to its data.
std::string packed_front(Codec codec, const Framing& framing, std::string_view header,
                         std::string index);

}  // namespace headrace
