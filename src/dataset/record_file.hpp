// One shard of a dataset: a .npy, safetensors, packed or raw file, seen as columns of records.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "format/token_headers.hpp"
#include "headrace/dataset.hpp"
#include "table/column.hpp"

namespace headrace::dataset {

/// The tokens of a shard at which documents begin, in order, of those after token `first` and
/// before token `first + count`. Thread-safe.
using FindDocuments =
    std::function<std::vector<std::uint64_t>(std::uint64_t first, std::uint64_t count)>;

/// An open shard, whose header has been checked.
class RecordFile {
 public:
  /// The bytes of one field for all records. Records are consecutive, and may overlap.
  struct Column {
    TensorInfo record;
    Extent extent;
    table::Column stored;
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
  /// Reads bytes of the file, unverified. For a packed file, `extent` refers to the original.
  std::string read_plain(Extent extent) const;
  /// The tensor of a shard from `headrace.prepare` that has each row's first token, or null.
  const model::Shard::Entry* document_starts() const { return document_starts_; }

  /// Makes reads use and extend `verified`, which outlives the file, and is empty at first.
  void remember_checks(std::vector<std::unique_ptr<table::VerifiedBlocks>>& verified);

  FindDocuments find_documents;  ///< Set by the Catalog, if the options ask for documents.

 private:
  void parse_tensors(const DatasetOptions& options);
  void parse_prepared(std::size_t entry, const std::optional<RecordCut>& cut);
  void parse_array(std::string_view start, const std::optional<RecordCut>& cut);
  void parse_raw(const RecordCut& cut, const format::RawLayout& layout);
  void add_column(TensorInfo whole, std::uint64_t offset);
  void cut_into_records(RecordCut cut, bool holds_tokens, DType dtype, Extent data);

  std::unique_ptr<storage::Store> store_;
  std::optional<model::Shard> tensors_;
  const std::string name_;
  std::vector<Column> columns_;
  std::uint64_t records_ = 0;
  const model::Shard::Entry* document_starts_ = nullptr;
};

inline bool normalizes(const Conversion& conversion) {
  return !conversion.mean.empty() || !conversion.std.empty();
}
/// How many elements consecutive records share. `cut` must have passed `check_cut`.
std::uint64_t shared_elements(const std::optional<RecordCut>& cut);
/// Throws if the record shape or the overlap is invalid.
void check_cut(const RecordCut& cut);

}  // namespace headrace::dataset
