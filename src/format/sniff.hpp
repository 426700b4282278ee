// Identifying a file from its first bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "util/extent.hpp"

namespace headrace::format {

/// The number of bytes at the start of a file that identify it.
inline constexpr std::size_t sniff_size = 512;

/// Returns the bytes of an extent, which must lie within the file.
using ReadExtent = std::function<std::string(Extent)>;

/// A file as a parser sees it. The name and the first bytes are views, and must outlive it.
struct FileProbe {
  std::string_view name;  ///< For messages.
  std::uint64_t size = 0;
  std::string_view start;  ///< The first `sniff_size` bytes, or all of a shorter file.
  ReadExtent read;
};

/// The little-endian integer at that offset, or 0 if the bytes end before the integer does.
template <class Integer>
Integer integer_at(std::string_view bytes, std::size_t offset) {
  Integer value = 0;
  if (offset + sizeof value <= bytes.size()) std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

/// Whether a file begins as a JSON object does, such as a shard index.
bool looks_like_json(std::string_view start);

/// Whether a file's first 8 bytes could be the length of a safetensors header.
bool looks_like_header_length(std::string_view start);

bool is_lfs_pointer(std::string_view start);

/// Whether a file begins as HTML or XML does.
bool is_web_page(std::string_view start);

/// For a file that people mistake for a model: what it really is, and what to do about it.
std::optional<std::string_view> foreign_format(std::string_view start);

/// Throws the error for a file of `size` bytes that lacks `missing` more. Unless `exact`, that
/// number is a lower bound.
[[noreturn]] void fail_truncated(std::string_view file, std::uint64_t size, std::uint64_t missing,
                                 bool exact);

}  // namespace headrace::format
