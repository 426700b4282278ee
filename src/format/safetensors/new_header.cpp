#include "format/safetensors/new_header.hpp"

#include <fmt/format.h>

#include <cstring>

#include "format/shard_index.hpp"
#include "node/json_text.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::format::safetensors {

NewHeader::NewHeader(const std::vector<TensorInfo>& tensors,
                     const std::map<std::string, std::string>& metadata, bool is_bare)
    : is_bare_(is_bare) {
  for (const auto& [key, value] : metadata) {
    after_checksums_ += ',' + node::json_string(key) + ':' + node::json_string(value);
  }
  after_checksums_ += '}';
  for (const TensorInfo& tensor : tensors) file_size_ += tensor.bytes();
  checksums_.block_size = block_size_for(file_size_);

  std::uint64_t at = 0;
  std::size_t sums = 0;
  entries_.reserve(tensors.size());
  for (const TensorInfo& tensor : tensors) {
    const std::uint64_t size = tensor.bytes();
    after_checksums_ += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                    node::json_string(tensor.name), to_string(tensor.dtype),
                                    fmt::join(tensor.shape, ","), at, at + size);
    entries_.push_back({at, sums});
    at += size;
    sums += checksums_.blocks_in(size);
  }
  after_checksums_ += '}';
  checksums_.sums.resize(sums);

  const std::uint64_t data_start = text().size();
  if (data_start - length_prefix_size > max_header_size) {
    fail(ErrorKind::argument,
         "the header would be {} bytes, and safetensors allows {}; use smaller shards or less "
         "metadata",
         data_start - length_prefix_size, max_header_size);
  }
  for (Entry& entry : entries_) entry.offset += data_start;
  file_size_ += data_start;
}

// `after_checksums_` continues an open object of metadata: with ",KEY:VALUE" for each entry, and
// then "}". Each tensor follows after a comma.
std::string NewHeader::bare_text() const {
  const std::string start = std::string(length_prefix_size, '\0') + '{';
  if (after_checksums_[0] == ',') return start + R"("__metadata__":{)" + after_checksums_.substr(1);
  return start + after_checksums_.substr(after_checksums_[1] == ',' ? 2 : 1);
}

std::string NewHeader::text() const {
  std::string text = is_bare_ ? bare_text() : header_start(checksums_) + after_checksums_;
  text.resize(align_up(text.size(), is_bare_ ? length_prefix_size : data_alignment), ' ');
  const std::uint64_t size = text.size() - length_prefix_size;
  std::memcpy(text.data(), &size, sizeof size);
  return text;
}

void check_storable(const TensorInfo& tensor) {
  node::json_string(tensor.name);
  if (tensor.name == "__metadata__") {
    fail(ErrorKind::argument, "a tensor cannot be named '__metadata__', which safetensors keeps");
  }
  if (checked_product(tensor.shape, bit_width(tensor.dtype)) != 8 * tensor.bytes()) {
    fail(ErrorKind::argument, "tensor {} does not end on a byte boundary", quote(tensor.name));
  }
}

void check_storable(const std::map<std::string, std::string>& metadata) {
  std::uint64_t size = 0;
  for (const auto& [key, value] : metadata)
    size += node::json_string(key).size() + node::json_string(value).size();
  check_listing_size(size);
}

}  // namespace headrace::format::safetensors
