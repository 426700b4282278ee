#include "table/row_memory.hpp"

#include <algorithm>
#include <cstring>

#include "device/record_gather.hpp"
#include "engine/strides.hpp"
#include "util/error.hpp"

namespace headrace::table {
namespace {

// Appends the rows that lie along a tensor's leading dimensions, in as few spans as possible.
void append_spans(std::vector<RowMemory::Span>& spans, std::byte* first,
                  std::span<const std::uint64_t> sizes, std::span<const std::int64_t> strides) {
  RowMemory::Span inner{first, 1};
  for (; !sizes.empty(); sizes = sizes.first(sizes.size() - 1)) {
    const std::int64_t stride = strides[sizes.size() - 1];
    if (inner.count == 1) inner.stride = stride;
    if (sizes.back() != 1 && stride != inner.stride * static_cast<std::int64_t>(inner.count)) break;
    inner.count *= sizes.back();
  }
  const auto repeat = [&](auto self, std::byte* at, std::size_t d) -> void {
    if (d == sizes.size()) return spans.push_back({at, inner.count, inner.stride});
    for (std::uint64_t i = 0; i < sizes[d]; ++i, at += strides[d]) self(self, at, d + 1);
  };
  if (inner.count > 0) repeat(repeat, first, 0);
}

}  // namespace

std::vector<std::int64_t> dense_strides_of(const Shape& shape, DType dtype) {
  return engine::dense_strides(engine::addressable_shape(shape, dtype),
                               device::width_of(engine::addressable_dtype(dtype)));
}

std::uint64_t check_index(const Tensor& index) {
  if (!device::is_integer(index.dtype) || index.dtype == DType::boolean)
    fail(ErrorKind::argument, "the index must hold integers, not {}", to_string(index.dtype));
  engine::check_tensor(Direction::write, "index", index);
  const std::uint64_t count = checked_product(index.shape, 1).value_or(0);
  const auto dense = dense_strides_of(index.shape, index.dtype);
  for (std::size_t d = 0; d < index.strides.size() && count > 0; ++d) {
    if (index.shape[d] > 1 && index.strides[d] != dense[d])
      fail(ErrorKind::argument, "the index must be dense and row-major");
  }
  return count;
}

std::vector<std::uint64_t> resolve_index(std::span<const std::byte> bytes, DType dtype,
                                         std::uint64_t rows, std::string_view table) {
  std::vector<std::uint64_t> resolved(bytes.size() / device::width_of(dtype));
  device::visit_integer(dtype, [&](auto value) {
    for (std::size_t i = 0; i < resolved.size(); ++i) {
      std::memcpy(&value, &bytes[i * sizeof value], sizeof value);
      // NOLINTNEXTLINE(*-signed-char-misuse): it is a number
      resolved[i] = static_cast<std::uint64_t>(value) + (std::cmp_less(value, 0) ? rows : 0);
      if (resolved[i] < rows) continue;
      throw IndexOutOfRange(
          ErrorKind::argument,
          fmt::format("{}: has {} rows, so the index {} is out of range", table, rows, +value));
    }
  });
  return resolved;
}

RowMemory RowMemory::of(Direction direction, std::span<const Tensor> tensors,
                        const Shape& row_shape, std::uint64_t count) {
  RowMemory memory;
  std::uint64_t found = 0;
  for (const Tensor& tensor : tensors) {
    const Shape& shape = tensor.shape;
    const std::size_t leading = shape.size() - std::min(shape.size(), row_shape.size());
    if (!std::ranges::equal(std::span(shape).subspan(leading), row_shape)) {
      fail(ErrorKind::mismatch, "the rows have shape {}, which does not end with a row's shape, {}",
           format_shape(shape), format_shape(row_shape));
    }
    engine::check_tensor(direction, "rows", tensor);
    const auto strides =
        tensor.strides.empty() ? dense_strides_of(shape, tensor.dtype) : tensor.strides;
    Tensor row{tensor.dtype, {1}, {.device = tensor.memory.device}, {0}};
    for (std::size_t d = leading; d < shape.size(); ++d) {
      row.shape.push_back(shape[d]);
      row.strides.push_back(shape[d] == 1 ? 0 : strides[d]);
    }
    if (&tensor == tensors.data()) memory.row = row;
    if (row.dtype != memory.row.dtype || row.memory.device != memory.row.memory.device ||
        row.strides != memory.row.strides)
      fail(ErrorKind::mismatch, "the tensors of the rows differ in dtype, device or strides");
    found += checked_product(std::span(shape).first(leading), 1).value_or(0);
    append_spans(memory.spans, tensor.memory.data + tensor.offset, std::span(shape).first(leading),
                 strides);
  }
  if (found != count)
    fail(ErrorKind::mismatch, "the index has {} values, but there are {} rows", count, found);
  return memory;
}

RowMemory RowMemory::dense_at(std::byte* memory, std::uint64_t count) const {
  return {{row.dtype, row.shape, {}, dense_strides_of(row.shape, row.dtype)},
          {{memory, count, static_cast<std::int64_t>(row_bytes())}}};
}

RowMemory RowMemory::subrange(std::uint64_t first, std::uint64_t count) const {
  RowMemory part{row};
  for (auto span = spans.begin(); count > 0; ++span) {
    const std::uint64_t skipped = std::min(first, span->count);
    const std::uint64_t taken = std::min(count, span->count - skipped);
    if (taken > 0) {
      part.spans.push_back(
          {span->first + static_cast<std::int64_t>(skipped) * span->stride, taken, span->stride});
    }
    first -= skipped;
    count -= taken;
  }
  return part;
}

std::vector<device::Piece> RowMemory::pieces_from(DType stored) const {
  const Shape shape = engine::addressable_shape(row.shape, row.dtype);
  const auto stored_strides = dense_strides_of(row.shape, stored);
  std::vector<device::Axis> axes(shape.size());
  for (std::size_t d = 0; d < shape.size(); ++d)
    axes[d] = {shape[d], static_cast<std::uint64_t>(stored_strides[d]), row.strides[d]};
  device::Piece box{.transform = {engine::addressable_dtype(stored),
                                  engine::addressable_dtype(row.dtype), nullptr}};
  std::vector<device::Piece> pieces;
  for (const Span& span : spans) {
    axes[0].size = span.count;
    axes[0].target_stride = span.stride;
    box.target = span.first;
    device::append_box(pieces, box, axes);
    box.origin += span.count * axes[0].source_stride;
  }
  return pieces;
}

std::uint64_t run_length(const device::Piece& piece) {
  const device::Layout* layout = piece.transform.layout.get();
  if (layout == nullptr) return piece.count;
  const device::Axis& axis = layout->axes[layout->rank - 1];
  return device::is_dense({&axis, 1}, piece.transform) ? axis.size : 1;
}

void for_each_run(const device::Piece& piece, const std::function<void(device::Piece)>& each) {
  const device::Transform& transform = piece.transform;
  if (!transform.layout) return each(piece);
  const std::uint64_t length = run_length(piece);
  for (std::uint64_t first = piece.first, end = first + piece.count; first < end;) {
    const device::Position at = transform.locate(first);
    device::Piece run{piece.origin + at.source, piece.target + at.target};
    const std::uint64_t count = std::min(end - first, length - first % length);
    // As bytes, a plain copy can be cut anywhere.
    run.count = transform.from == transform.to ? count * transform.source_width() : count;
    if (transform.from != transform.to) run.transform = {transform.from, transform.to, nullptr};
    each(std::move(run));
    first += count;
  }
}

}  // namespace headrace::table
