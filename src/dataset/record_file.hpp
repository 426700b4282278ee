#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "headrace/dataset.hpp"
#include "shard.hpp"
#include "token_headers.hpp"

namespace headrace {

/// One opened shard of a dataset, whatever its format, with its header checked.
class RecordFile {
 public:
  /// Where one field's records lie. They follow each other, but for the overlap.
  struct Column {
    TensorInfo record;
    Extent extent;
    std::size_t entry = 0;  ///< Among `tensors`.
  };

  /// `find_layout` is called only for a file that is to be read as raw records.
  RecordFile(std::unique_ptr<Store> opened, const DatasetOptions& options,
             const std::function<RawLayout(const FileProbe&)>& find_layout);

  Store& store() const { return tensors_ ? *tensors_->store : *store_; }
  /// Set for a safetensors or packed file.
  const std::optional<Shard>& tensors() const { return tensors_; }
  /// In name order.
  const std::vector<Column>& columns() const { return columns_; }
  std::uint64_t records() const { return records_; }
  /// A CRC32C of the first, middle and last bytes of each column, which it reads. It is the same
  /// for a packed file as for its original.
  std::uint32_t sample_checksum() const;

 private:
  std::string read_plain(Extent extent) const;
  void take_tensors(Verify verify);
  void take_array(std::string_view start, const std::optional<RecordCut>& cut);
  void take_raw(const RecordCut& cut, RawLayout layout);
  void take_rows(TensorInfo whole, std::uint64_t offset);
  void cut_up(const RecordCut& cut, DType dtype, Extent data);

  std::unique_ptr<Store> store_;
  std::optional<Shard> tensors_;
  const std::string name_;
  std::vector<Column> columns_;
  std::uint64_t records_ = 0;
};

inline bool normalizes(const Conversion& conversion) {
  return !conversion.mean.empty() || !conversion.std.empty();
}
/// The elements that neighbouring records share. The cut must have been checked.
std::uint64_t shared_elements(const std::optional<RecordCut>& cut);
/// Throws unless it can cut a file.
void check_cut(const RecordCut& cut);

}  // namespace headrace
