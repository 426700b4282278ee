// The layout and the header of a safetensors file that is to be written.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "format/safetensors/checksums.hpp"

namespace headrace::format::safetensors {

/// The header's length is known before the checksums are, so that the data can be written first.
class NewHeader {
 public:
  struct Entry {
    std::uint64_t offset = 0;   ///< The tensor's offset in the file.
    std::size_t first_sum = 0;  ///< The index of its first block in `checksums().sums`.
  };

  /// The tensors lie in this order, from a 4 KiB boundary. A bare header is the safetensors
  /// package's: it leaves the checksums out, and ends at a multiple of 8 bytes. Throws if the
  /// header would be too long.
  NewHeader(const std::vector<TensorInfo>& tensors,
            const std::map<std::string, std::string>& metadata, bool is_bare = false);

  const std::vector<Entry>& entries() const { return entries_; }
  std::uint64_t file_size() const { return file_size_; }
  /// The writer fills these in before it calls `text`.
  Checksums& checksums() { return checksums_; }
  /// All the bytes that come before the data, with a blank digest.
  std::string text() const;

 private:
  std::string bare_text() const;

  bool is_bare_;
  std::string after_checksums_;
  Checksums checksums_;
  std::vector<Entry> entries_;
  std::uint64_t file_size_ = 0;
};

/// Throws unless a safetensors file can hold this tensor, or this metadata.
void check_storable(const TensorInfo& tensor);
void check_storable(const std::map<std::string, std::string>& metadata);

}  // namespace headrace::format::safetensors
