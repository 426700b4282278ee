// Decoding GDeflate, in order to convert stored files to another codec. The decoder is the host
// library of NVIDIA's nvCOMP, which a crafted file can make write out of bounds.
#pragma once

#include "codec/compressor.hpp"

namespace headrace::codec {

/// Lets this process decode GDeflate. Only a user's explicit request may lead to this call.
void trust_gdeflate();
/// Throws, with the way to convert `file`, unless GDeflate is trusted and nvCOMP is installed.
void require_gdeflate(std::string_view file);
std::unique_ptr<Compressor> make_gdeflate();

}  // namespace headrace::codec
