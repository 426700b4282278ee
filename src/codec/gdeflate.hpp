// GDeflate on the CPU, by the host library of NVIDIA's nvCOMP, which is opened if it is there.
#pragma once

#include "codec/compressor.hpp"

namespace headrace::codec {

void require_gdeflate(std::string_view subject);
std::unique_ptr<Compressor> make_gdeflate();

}  // namespace headrace::codec
