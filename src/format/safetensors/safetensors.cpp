#include "format/safetensors/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <tuple>
#include <unordered_set>

#include "format/digest.hpp"
#include "format/names.hpp"
#include "format/safetensors/checksums.hpp"
#include "format/sniff.hpp"
#include "util/arithmetic.hpp"
#include "util/cancel.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::format::safetensors {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors data is little-endian");

// Of entries with one name the last counts, as in the safetensors package.
void drop_shadowed(std::vector<StoredTensor>& tensors) {
  std::vector<bool> shadowed(tensors.size());
  std::unordered_set<std::string_view> seen(tensors.size());
  for (std::size_t i = tensors.size(); i-- > 0;) {
    check_cancelled_sometimes(i);
    shadowed[i] = !seen.insert(tensors[i].info.name).second;
  }
  if (seen.size() == tensors.size()) return;
  std::vector<StoredTensor> kept;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!shadowed[i]) kept.push_back(std::move(tensors[i]));
  }
  tensors = std::move(kept);
}

void check_stored_tensor(const StoredTensor& tensor, std::uint64_t expected_begin,
                         std::string_view file) {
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

bool sniff_safetensors(std::string_view start) {
  return has_own_key_layout(start) || (looks_like_header_length(start) &&
                                       trim(start.substr(length_prefix_size)).starts_with('{'));
}

TensorIndex parse_safetensors(const FileProbe& file, bool wants_checksums) {
  return index_from_header(parse_safetensors_header(file), file.name, wants_checksums);
}

constexpr std::array safetensors_extensions{safetensors_extension};

}  // namespace

const Format safetensors_format{safetensors_extensions, sniff_safetensors, parse_safetensors};

std::uint64_t header_size(std::string_view start, std::uint64_t file_size, std::string_view file) {
  const auto size = integer_at<std::uint64_t>(start, 0);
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

Header parse_header(std::string_view json, std::uint64_t data_size, std::string_view file) {
  Header header = read_header_json(json, file);
  drop_shadowed(header.tensors);
  const auto by_offset = [](const StoredTensor& a, const StoredTensor& b) {
    return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
  };
  if (!std::ranges::is_sorted(header.tensors, by_offset)) {
    std::ranges::stable_sort(header.tensors, by_offset);
  }
  std::uint64_t end = 0;
  for (const StoredTensor& tensor : header.tensors) {
    check_stored_tensor(tensor, end, file);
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

FileHeader parse_safetensors_header(const FileProbe& file) {
  FileHeader parsed;
  try {
    parsed.text =
        file.read({0, length_prefix_size + header_size(file.start, file.size, file.name)});
    parsed.header = parse_header(std::string_view(parsed.text).substr(length_prefix_size),
                                 file.size - parsed.text.size(), file.name);
  } catch (const Error& error) {
    // If the header matches its digest, the fault lies elsewhere, such as in truncated data.
    if (error.kind() != ErrorKind::format || !has_own_key_layout(file.start) ||
        verified_digest(parsed.text))
      throw;
    fail(ErrorKind::checksum,
         "{}: the header is damaged or incomplete; restore the file from a copy ({})", file.name,
         error.what());
  }
  return parsed;
}

TensorIndex index_from_header(FileHeader parsed, std::string_view file, bool wants_checksums) {
  const std::uint64_t data_start = parsed.text.size();
  TensorIndex index{.metadata = std::move(parsed.header.metadata),
                    .data_start = data_start,
                    .frames = std::move(parsed.frames)};
  std::map<std::string, std::string> own;
  if (index.metadata) own = take_own_entries(*index.metadata);
  if (!own.empty() && index.metadata->empty()) index.metadata.reset();

  if (!own.empty() && wants_checksums) {
    index.digest = verified_digest(parsed.text).value_or("");
    index.has_stale_checksums = index.digest.empty();
    if (!index.has_stale_checksums)
      index.checksums = parse_checksums(std::move(own), parsed.header.tensors, file);
  }
  // A program that rewrites a file orders the keys differently, or does not pad the header to a
  // page. So a mismatch in Headrace's own layout is damage.
  if (index.has_stale_checksums && data_start % data_alignment == 0 &&
      has_own_key_layout(parsed.text)) {
    fail(ErrorKind::checksum,
         "{}: the header is damaged: it does not match its digest; restore the file from a copy",
         file);
  }
  index.entries.reserve(parsed.header.tensors.size());
  for (StoredTensor& tensor : parsed.header.tensors)
    index.entries.push_back({std::move(tensor.info), data_start + tensor.begin});
  return index;
}

}  // namespace headrace::format::safetensors
