// Telling a file of raw records from one that holds something else.
//
// Raw records may begin with any bytes. So each test here needs more evidence than tokens or
// pixels could give by chance, and a two-byte magic number is not enough.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

#include "front.hpp"

namespace headrace {

/// A file that is being identified.
struct FileProbe {
  std::string_view name;
  std::uint64_t size = 0;
  std::string_view start;  ///< Up to sniff_size bytes.
  ReadExtent read;
};

/// The little-endian integer at that offset, or 0 where the bytes end sooner.
template <class Integer>
Integer integer_at(std::string_view bytes, std::size_t offset) {
  Integer value = 0;
  if (offset + sizeof value <= bytes.size()) std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

/// The file's format and what to do about it, if it is a container, an archive or compressed. With
/// `skips_header`, formats that can keep raw records after a header are not reported.
std::optional<std::string_view> container_format(const FileProbe& file, bool skips_header);

/// What the file is, if it is text that cannot be meant as elements of `width` bytes. Single bytes
/// may be a corpus of text, so for those only what a failed download leaves is reported.
std::optional<std::string_view> unwanted_text(const FileProbe& file, std::size_t width);

/// Whether it begins with a safetensors header, which may be cut short, or is a packed file.
bool begins_as_tensors(std::string_view start);

}  // namespace headrace
