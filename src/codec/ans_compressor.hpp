// The codec `ans` on the CPU.
#pragma once

#include "codec/compressor.hpp"

namespace headrace::codec {

std::unique_ptr<Compressor> make_ans();

}  // namespace headrace::codec
