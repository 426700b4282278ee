// One shard of a dataset: a .npy, safetensors, packed or raw file, seen as columns of records.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "format/token_headers.hpp"
#include "headrace/dataset.hpp"
#include "model/shard.hpp"

namespace headrace::dataset {

/// An open shard, whose header has been checked.
class RecordFile {
 public:
  /// The bytes of one field for all records. Records are consecutive, and may overlap.
  struct Column {
    TensorInfo record;
    Extent extent;
    std::size_t entry = 0;  ///< The column's index among the entries of `tensors()`.
  };

  /// `find_layout` is called only for a file that is to be read as raw records.
  RecordFile(std::unique_ptr<storage::Store> opened, const DatasetOptions& options,
             const std::function<format::RawLayout(const format::FileProbe&)>& find_layout);

  storage::Store& store() const { return tensors_ ? *tensors_->store : *store_; }
  /// Set for a safetensors or packed file.
  const std::optional<model::Shard>& tensors() const { return tensors_; }
  /// The columns, sorted by name.
  const std::vector<Column>& columns() const { return columns_; }
  std::uint64_t records() const { return records_; }
  /// Reads the first, middle and last bytes of each column, and returns their CRC32C. A packed file
  /// gives the same result as its original.
  std::uint32_t sample_checksum() const;

 private:
  std::string read_plain(Extent extent) const;
  void parse_tensors(Verify verify);
  void parse_array(std::string_view start, const std::optional<RecordCut>& cut);
  void parse_raw(const RecordCut& cut, const format::RawLayout& layout);
  void add_column(TensorInfo whole, std::uint64_t offset);
  void cut_into_records(const RecordCut& cut, DType dtype, Extent data);

  std::unique_ptr<storage::Store> store_;
  std::optional<model::Shard> tensors_;
  const std::string name_;
  std::vector<Column> columns_;
  std::uint64_t records_ = 0;
};

inline bool normalizes(const Conversion& conversion) {
  return !conversion.mean.empty() || !conversion.std.empty();
}
/// How many elements consecutive records share. `cut` must have passed `check_cut`.
std::uint64_t shared_elements(const std::optional<RecordCut>& cut);
/// Throws if the record shape or the overlap is invalid.
void check_cut(const RecordCut& cut);

}  // namespace headrace::dataset
