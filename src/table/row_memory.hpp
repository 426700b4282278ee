// The caller's side of a gather or a scatter: the index, and the memory of the rows.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "device/piece.hpp"
#include "headrace/error.hpp"
#include "headrace/tensor.hpp"

namespace headrace::table {

/// The error for a value of an index that names no row.
class IndexOutOfRange : public Error {
  using Error::Error;
};

/// Row-major strides in bytes, for any dtype.
std::vector<std::int64_t> dense_strides_of(const Shape& shape, DType dtype);

/// Throws unless `index` is a dense tensor of integers. Returns the number of its values.
std::uint64_t check_index(const Tensor& index);
/// The rows that an index's bytes, in host memory, name in a table of `rows` rows.
std::vector<std::uint64_t> resolve_index(std::span<const std::byte> bytes, DType dtype,
                                         std::uint64_t rows, std::string_view table);

/// Where each row lies in the memory of one device.
struct RowMemory {
  /// Rows at equal distances.
  struct Span {
    std::byte* first = nullptr;
    std::uint64_t count = 0;
    std::int64_t stride = 0;
  };

  /// Throws unless the tensors suit an index of `count` values, and rows of that shape.
  static RowMemory of(Direction direction, std::span<const Tensor> tensors, const Shape& row_shape,
                      std::uint64_t count);
  /// `count` dense rows like these, in host memory.
  RowMemory dense_at(std::byte* memory, std::uint64_t count) const;
  RowMemory subrange(std::uint64_t first, std::uint64_t count) const;

  std::uint64_t row_bytes() const { return TensorInfo{"", row.dtype, row.shape}.bytes(); }
  /// The pieces that would fill the rows from a file which held them end to end, as `stored`.
  std::vector<device::Piece> pieces_from(DType stored) const;

  Tensor
      row;  ///< One row, with a first dimension of 1. It has strides, and a device but no memory.
  std::vector<Span> spans;
};

/// The number of elements in each run of the piece that is dense on both sides.
std::uint64_t run_length(const device::Piece& piece);
/// Calls `each` with every such run, as a piece with no layout.
void for_each_run(const device::Piece& piece, const std::function<void(device::Piece)>& each);

}  // namespace headrace::table
