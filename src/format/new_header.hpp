// The layout and the header of a file that is to be written.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "checksums.hpp"

namespace headrace {

/// Its length is known before the checksums are, so that the data can be written first.
class NewHeader {
 public:
  struct Entry {
    std::uint64_t offset = 0;  ///< In the file.
    std::size_t first_sum = 0;
  };

  /// The tensors lie in this order, from a 4 KiB boundary. Throws if the header would be too long.
  NewHeader(const std::vector<TensorInfo>& tensors,
            const std::map<std::string, std::string>& metadata);

  const std::vector<Entry>& entries() const { return entries_; }
  std::uint64_t file_size() const { return file_size_; }
  /// To be filled in.
  Checksums& checksums() { return checksums_; }
  /// All that comes before the data, with a blank seal.
  std::string text() const;

 private:
  std::string after_checksums_;
  Checksums checksums_;
  std::vector<Entry> entries_;
  std::uint64_t file_size_ = 0;
};

/// Throws unless a file can hold this tensor, or this metadata.
void check_storable(const TensorInfo& tensor);
void check_storable(const std::map<std::string, std::string>& metadata);

}  // namespace headrace
