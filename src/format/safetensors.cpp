#include "safetensors.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>
#include <unordered_set>

#include "arithmetic.hpp"
#include "fail.hpp"
#include "header_json.hpp"
#include "sniff.hpp"
#include "text.hpp"

namespace headrace {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

// Of entries with one name the last counts, as in the reference.
void drop_shadowed(std::vector<StoredTensor>& tensors, const Poll& poll) {
  std::vector<bool> shadowed(tensors.size());
  std::unordered_set<std::string_view> seen(tensors.size());
  for (std::size_t i = tensors.size(); i-- > 0;) {
    poll_sometimes(poll, i);
    shadowed[i] = !seen.insert(tensors[i].info.name).second;
  }
  if (seen.size() == tensors.size()) return;
  std::vector<StoredTensor> kept;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!shadowed[i]) kept.push_back(std::move(tensors[i]));
  }
  tensors = std::move(kept);
}

void check_tensor(const StoredTensor& tensor, std::uint64_t expected_begin, std::string_view file) {
  const auto& [name, dtype, shape] = tensor.info;
  const auto reject = [&](const std::string& cause) {
    fail(ErrorKind::format, "{}: tensor {} {}", file, quote(tensor.info.name), cause);
  };
  if (tensor.end < tensor.begin) reject("has data_offsets that end before they begin");
  if (tensor.begin != expected_begin) {
    reject(fmt::format("begins at offset {}, not {}: it {}", tensor.begin, expected_begin,
                       tensor.begin < expected_begin ? "overlaps another" : "leaves a hole"));
  }
  const auto bits = checked_product(shape, bit_width(dtype));
  if (!bits) reject(fmt::format("has shape {}, whose size overflows", format_shape(shape)));
  if (*bits % 8 != 0) reject("does not end on a byte boundary");
  if (*bits / 8 != tensor.end - tensor.begin) {
    reject(fmt::format("is {} {}, which takes {} bytes, but its data_offsets span {}",
                       to_string(dtype), format_shape(shape), *bits / 8,
                       tensor.end - tensor.begin));
  }
}

}  // namespace

void fail_truncated(std::string_view file, std::uint64_t size, std::uint64_t missing, bool exact) {
  fail(ErrorKind::format,
       "{}: is truncated, like a half-finished download: it has {} bytes, and {}{} bytes are "
       "missing; download it again",
       file, size, exact ? "" : "at least ", missing);
}

std::uint64_t header_size(std::string_view start, std::uint64_t file_size, std::string_view file) {
  std::uint64_t size = 0;
  std::memcpy(&size, start.data(), std::min(start.size(), sizeof size));
  const bool has_prefix = file_size >= length_prefix_size;
  const bool plausible = has_prefix && size > 0 && size <= max_header_size;
  if (plausible && size <= file_size - length_prefix_size) return size;

  if (const auto what = foreign_format(start)) {
    fail(ErrorKind::format, "{}: is not a safetensors file, but {}", file, *what);
  }
  if (!has_prefix) fail_truncated(file, file_size, length_prefix_size - file_size, false);
  if (plausible) fail_truncated(file, file_size, length_prefix_size + size - file_size, false);
  fail(ErrorKind::format,
       "{}: is not a safetensors file: its header would be {} bytes, and must be from 2 to {}",
       file, size, max_header_size);
}

Header parse_header(std::string_view json, std::uint64_t data_size, std::string_view file,
                    const Poll& poll) {
  Header header = read_header_json(json, file, poll);
  drop_shadowed(header.tensors, poll);
  const auto by_offset = [](const StoredTensor& a, const StoredTensor& b) {
    return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
  };
  if (!std::ranges::is_sorted(header.tensors, by_offset)) {
    std::ranges::stable_sort(header.tensors, by_offset);
  }
  std::uint64_t end = 0;
  for (const StoredTensor& tensor : header.tensors) {
    check_tensor(tensor, end, file);
    end = tensor.end;
  }
  if (end > data_size) {
    fail_truncated(file, length_prefix_size + json.size() + data_size, end - data_size, true);
  }
  if (end < data_size) {
    fail(ErrorKind::format, "{}: has {} stray bytes after its last tensor", file, data_size - end);
  }
  return header;
}

}  // namespace headrace
