#include "format/tensor_index.hpp"

#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::format {
namespace {

// The stride of a dimension of size 1 does not matter.
bool has_dense_strides(const IndexEntry& entry) {
  std::uint64_t dense = bit_width(entry.info.dtype) / 8;
  for (std::size_t d = entry.strides.size(); d-- > 0; dense *= entry.info.shape[d]) {
    if (entry.info.shape[d] > 1 && entry.strides[d] != dense) return false;
  }
  return true;
}

// The bytes from the first element to the end of the last. Unset if that overflows.
std::optional<std::uint64_t> strided_span(const IndexEntry& entry) {
  std::uint64_t span = bit_width(entry.info.dtype) / 8;
  for (std::size_t d = 0; d < entry.strides.size(); ++d) {
    const auto reach = checked_multiply(entry.strides[d], entry.info.shape[d] - 1);
    if (!reach || __builtin_add_overflow(span, *reach, &span)) return std::nullopt;
  }
  return span;
}

}  // namespace

Extent check_entry(IndexEntry& entry, std::uint64_t file_size, std::string_view file) {
  const TensorInfo& info = entry.info;
  const auto reject = [&](const std::string& cause) {
    fail(ErrorKind::format, "{}: tensor {} {}", file, quote(info.name), cause);
  };
  const unsigned width_in_bits = bit_width(info.dtype);
  const auto bits = checked_product(info.shape, width_in_bits);
  if (!bits) reject(fmt::format("has shape {}, whose size overflows", format_shape(info.shape)));
  if (*bits % 8 != 0) reject("does not end on a byte boundary");

  if (!entry.strides.empty()) {
    if (entry.strides.size() != info.shape.size())
      reject("does not have one stride for each dimension");
    if (width_in_bits < 8) reject("has strides, which elements of less than a byte cannot have");
    for (const std::uint64_t stride : entry.strides) {
      if (stride % (width_in_bits / 8) != 0)
        reject(
            fmt::format("has a stride of {} bytes, which is no whole number of elements", stride));
    }
    if (*bits == 0 || has_dense_strides(entry)) entry.strides.clear();
  }

  const auto span = entry.strides.empty() ? std::optional(*bits / 8) : strided_span(entry);
  if (!span) reject("lies outside the file: its strides overflow");
  if (*span > file_size || entry.offset > file_size - *span) {
    reject(
        fmt::format("lies outside the file: it spans {} bytes from offset {}, and the file has {}",
                    *span, entry.offset, file_size));
  }
  return {entry.offset, *span};
}

}  // namespace headrace::format
