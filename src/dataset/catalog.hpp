// The list of a dataset's shards, and where each record is in them.
#pragma once

#include <algorithm>
#include <memory>
#include <set>
#include <vector>

#include "dataset/field.hpp"
#include "dataset/record_file.hpp"
#include "engine/runtime.hpp"
#include "storage/location.hpp"

namespace headrace::dataset {

/// The shards of a dataset, which all have the same fields. Records are numbered consecutively
/// across the shards. The catalog keeps no file open, and is thread-safe.
class Catalog {
 public:
  /// Consecutive records of one shard. `first` counts from the start of that shard.
  struct ShardRange {
    std::size_t shard = 0;
    std::uint64_t first = 0;
    std::uint64_t count = 0;
  };

  /// Opens and checks every shard. `options` and `runtime` must outlive the catalog.
  Catalog(const Source& source, const DatasetOptions& options, const Runtime& runtime);

  const std::vector<Field>& fields() const { return fields_; }
  std::uint64_t records() const { return bounds_.back(); }
  /// The first record of each of the source's paths, and then `records()`.
  const std::vector<std::uint64_t>& source_bounds() const { return source_bounds_; }
  /// The stored size of one record. Never 0.
  std::uint64_t record_bytes() const { return record_bytes_; }
  std::uint64_t file_bytes() const { return file_bytes_; }
  /// The smallest efficient read in bytes: a page, a checksum block, a frame or a remote request.
  std::uint64_t min_read() const { return min_read_; }
  std::size_t shards() const { return shards_.size(); }
  /// The number of drives that hold shards.
  std::size_t drives() const { return drives_.size(); }
  bool is_remote() const { return shards_[0].location.is_remote(); }
  /// A checksum of how many records each shard has.
  std::uint32_t sizes_checksum() const { return sizes_checksum_; }
  /// A checksum of samples of each shard's records. It does not depend on names or dates.
  std::uint32_t contents_checksum() const { return contents_checksum_; }
  /// Records in a report whether reads are verified, and if not, why.
  void describe(engine::ReportBuilder& report_builder) const;

  /// The records from `record` to the end of its shard.
  ShardRange locate(std::uint64_t record) const {
    const auto end = std::ranges::upper_bound(bounds_, record);
    return {static_cast<std::size_t>(end - bounds_.begin() - 1), record - end[-1], *end - record};
  }
  std::uint64_t first_record(std::size_t shard) const { return bounds_[shard]; }
  /// These reopen a shard, and throw if it has changed since the catalog was made.
  std::unique_ptr<storage::Store> open_store(std::size_t shard) const;
  std::unique_ptr<RecordFile> open(std::size_t shard) const;

 private:
  struct ShardEntry {
    storage::Location location;
    std::string version;
    storage::FileStatus status;
    std::uint64_t size = 0;
    format::RawLayout layout;  // used only if the file is raw
    // What has been read of the shard and of its index of documents, if that is needed.
    std::shared_ptr<storage::SecondRead> second_read;
    // For each column. Only the thread that opens the shard changes the list.
    mutable std::vector<std::unique_ptr<table::VerifiedBlocks>> verified;
  };

  const DatasetOptions& options_;
  const Runtime& runtime_;
  std::vector<ShardEntry> shards_;     // none is empty, unless it is the only one
  std::vector<std::uint64_t> bounds_;  // shard i has records bounds_[i] to bounds_[i + 1]
  std::vector<std::uint64_t> source_bounds_{0};
  std::set<std::uint64_t> drives_;
  std::vector<TensorInfo> stored_;
  std::vector<Field> fields_;
  std::uint64_t record_bytes_ = 0;
  std::uint64_t file_bytes_ = 0;
  std::uint64_t min_read_ = 0;
  std::uint32_t sizes_checksum_ = 0;
  std::uint32_t contents_checksum_ = 0;
  bool is_checked_ = true;
  std::optional<Reason> stale_reason_;
};

}  // namespace headrace::dataset
