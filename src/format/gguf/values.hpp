// The names and the metadata values in a GGUF header.
#pragma once

#include <string>

#include "format/byte_cursor.hpp"
#include "format/tensor_index.hpp"

namespace headrace::format::gguf {

/// Reads a key or a tensor's name. Throws unless it is UTF-8.
std::string read_name(ByteCursor& in);

/// Reads a key and its value into the index, which must have metadata. A string is kept as it is,
/// and any other value becomes JSON in ASCII. A byte that is not UTF-8 becomes the escape \udcXX,
/// as in Python's "surrogateescape".
void read_metadata_entry(ByteCursor& in, TensorIndex& index);

}  // namespace headrace::format::gguf
