// NumPy's .npy format, which datasets read.
#pragma once

#include "format/format.hpp"

namespace headrace::format::npy {

/// Its index has one dense entry, with an empty name. The parser throws unless the file holds
/// exactly one little-endian, row-major array of numbers.
extern const Format npy_format;

}  // namespace headrace::format::npy
