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
///
/// Byte-level tokens of Latin text are the very bytes of that text in UTF-16LE or UTF-32LE. Such a
/// file counts as tokens if `is_dtype_stated`, by the user or an index, or if it is named as data.
std::optional<std::string_view> unwanted_text(const FileProbe& file, DType dtype,
                                              bool is_dtype_stated);

}  // namespace headrace::format
