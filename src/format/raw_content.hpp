// Telling a dataset's file of raw records from a file that holds something else.
//
// Raw records may begin with any bytes. So each test here needs more evidence than tokens or
// pixels could give by chance, and a two-byte magic number is not enough.
#pragma once

#include <optional>
#include <string_view>

#include "format/sniff.hpp"

namespace headrace::format {

/// The file's format and what to do about it, if it is a container, an archive or compressed. With
/// `skips_header`, formats that can keep raw records after a header are not reported.
std::optional<std::string_view> container_format(const FileProbe& file, bool skips_header);

/// Whether a file begins with a safetensors header, which may be cut short, or is a packed file.
bool begins_as_tensors(std::string_view start);

}  // namespace headrace::format
