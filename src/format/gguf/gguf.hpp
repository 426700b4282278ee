// GGUF, the format of llama.cpp, in versions 2 and 3.
#pragma once

#include <string_view>

#include "format/format.hpp"

namespace headrace::format::gguf {

/// A quantized tensor becomes U8, and its last dimension counts the bytes of a row's blocks. The
/// metadata has the file's strings as they are, and its other values as JSON text.
extern const Format gguf_format;

/// With a quantized tensor's name after it, this is the metadata key of the tensor's type.
inline constexpr std::string_view tensor_type_prefix = "gguf.tensor_type.";

}  // namespace headrace::format::gguf
