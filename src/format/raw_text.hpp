// Telling a dataset's file of raw records from text, in any encoding.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "format/sniff.hpp"
#include "headrace/dtype.hpp"

namespace headrace::format {

/// The last `max_size` bytes of a file, or all of a shorter one.
std::string last_bytes(const FileProbe& file, std::uint64_t max_size);

/// Whether the bytes are UTF-8, or nearly all ASCII, with no control codes. They may begin and end
/// within a character.
bool is_text(std::string_view bytes);

/// What the file is, if it is text that cannot be meant as elements of `dtype`. Single bytes
/// may be a corpus of text, so for those only the remains of a failed download are reported.
std::optional<std::string_view> unwanted_text(const FileProbe& file, DType dtype);

}  // namespace headrace::format
