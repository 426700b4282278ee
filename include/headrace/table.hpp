// Reading and writing the scattered rows of a stored tensor.
//
//   headrace::Table table("embeddings.npy");
//   headrace::Tensor rows = table.gather(index, stream);
//
// docs/tables.md describes the sources, the checksums and the speed.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "headrace/file.hpp"
#include "headrace/reader.hpp"

namespace headrace {

/// How a raw file is cut into rows.
struct RawRows {
  Shape shape;               ///< Of one row.
  DType dtype = DType::u8;   ///< What the file holds.
  std::uint64_t header = 0;  ///< The bytes before the first row.
};

struct TableOptions {
  /// `device`, `dtype`, `verify`, `require`, `engine` and `allocator` apply.
  LoadOptions load;
  /// Allows `scatter`, which needs a local .npy or raw file, or safetensors without checksums.
  bool is_writable = false;
  std::optional<RawRows> raw;
};

/// A stored tensor, whose *rows* are the indices of its first dimension. Copies share it, and any
/// number of threads may use it.
///
/// An `index` is a dense tensor of integers, of any shape and on any device. A negative value
/// counts from the end, and one out of range is an error before any byte moves. `rows` is a list of
/// tensors, usually one, that together have a row for each value. Each has the shape of a row after
/// any leading dimensions, and may be strided. They must agree in device, dtype and the strides
/// within a row. No byte of either moves before the work queued on `stream` has ended.
class Table {
 public:
  /// `name` is that of a model's tensor. It may be left out if the source has only one.
  explicit Table(const Source& source, const std::optional<std::string>& name = std::nullopt,
                 const TableOptions& options = {});
  /// A table with the options and the report of a reader, which must outlive it.
  Table(const Reader& reader, std::string_view name, const LoadOptions& destination);

  /// The whole tensor, with the dtype that it is stored in.
  const TensorInfo& info() const;
  /// A new tensor with room for the rows of an index of that shape, on the table's device.
  Tensor allocate(const Shape& index_shape) const;

  /// These return when the rows have been written.
  Tensor gather(const Tensor& index, Stream stream = nullptr) const;
  void gather(const Tensor& index, std::span<const Tensor> rows, Stream stream = nullptr) const;
  /// Returns at once, and work that is queued on `stream` afterwards waits for the rows. An index
  /// on the GPU is read, and so checked, only when the stream gets there.
  FileTransfer gather_ordered(const Tensor& index, std::span<const Tensor> rows,
                              Stream stream) const;

  /// Writes rows of the stored dtype. Of several for one value of the index, the last counts.
  void scatter(const Tensor& index, std::span<const Tensor> rows, Stream stream = nullptr) const;
  /// Makes the scatters that have returned durable.
  void sync() const;

  /// All that was moved so far, and the time since the table was opened.
  Report report() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace headrace
