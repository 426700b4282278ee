// The names and the metadata values in a GGUF header.
#pragma once

#include <string>

#include "format/byte_cursor.hpp"

namespace headrace::format::gguf {

/// Reads a key or a tensor's name. Throws unless it is UTF-8.
std::string read_name(ByteCursor& in);

/// Reads a value with its type. A string is returned as it is, and any other value as JSON. The
/// result is UTF-8: a byte that is not becomes the escape \udcXX, as in Python's "surrogateescape".
std::string read_value(ByteCursor& in);

}  // namespace headrace::format::gguf
