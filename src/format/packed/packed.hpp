// The packed format, .hrpack: a safetensors file whose data is compressed in frames. Its header
// consists of a preamble, the original file's header, and the index of the frames.
#pragma once

#include "format/safetensors/safetensors.hpp"

namespace headrace::format::packed {

extern const Format packed_format;

/// Whether a file with these first bytes is packed, even if its magic number is damaged.
bool looks_packed(std::string_view start);

/// Reads and checks the header of a safetensors file, whether it is packed or not.
safetensors::FileHeader parse_file_header(const FileProbe& file);

/// The offset of the first frame. It is known before any frame is compressed.
std::uint64_t packed_header_size(const codec::Framing& framing);

/// All the bytes before the first frame. `header` is the original file up to its data.
std::string packed_header(const codec::Framing& framing, std::string_view header,
                          std::string index);

/// Whether a file, packed or not, begins with a checksum of a header that holds the checksums of
/// all its data.
bool begins_with_checksum(std::string_view start);

}  // namespace headrace::format::packed
