// The safetensors format: the length of the header, a header of JSON, and the tensors end to end.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "format/format.hpp"

namespace headrace::format::safetensors {

extern const Format safetensors_format;

/// A file starts with the header's length, in this many bytes, little-endian.
inline constexpr std::uint64_t length_prefix_size = 8;
/// The limit of the safetensors package. It also bounds the tensor count, at about two million.
inline constexpr std::uint64_t max_header_size = 100'000'000;

/// A tensor as the JSON lists it. The offsets count from the end of the header.
struct StoredTensor {
  TensorInfo info;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

/// The contents of the JSON.
struct Header {
  std::vector<StoredTensor> tensors;
  std::optional<std::map<std::string, std::string>> metadata;
};

/// A file's header, both as stored and parsed.
struct FileHeader {
  std::string text;  ///< The safetensors file up to its data, with the length prefix.
  Header header;
  std::unique_ptr<const codec::Frames> frames;  ///< Null unless the file is packed.
};

/// The header's length, from a file's first bytes (up to sniff_size). Throws if the file cannot
/// be safetensors, and says what it is instead where that is known.
std::uint64_t header_size(std::string_view start, std::uint64_t file_size, std::string_view file);

/// The entries of a header as written. Their syntax and types are checked; their sizes are not.
Header read_header_json(std::string_view json, std::string_view file);

/// Accepts exactly the headers that the safetensors package accepts. `data_size` is the number of
/// bytes that follow the header. The tensors come back in file order.
Header parse_header(std::string_view json, std::uint64_t data_size, std::string_view file);

/// Reads and checks the header of a file that is not packed. It reads no more than the file has.
FileHeader parse_safetensors_header(const FileProbe& file);

/// The index that a header describes. With `wants_checksums`, a damaged header is an error.
TensorIndex index_from_header(FileHeader parsed, std::string_view file, bool wants_checksums);

}  // namespace headrace::format::safetensors
