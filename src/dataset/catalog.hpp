#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "field.hpp"
#include "record_file.hpp"
#include "runtime.hpp"

namespace headrace {

/// A dataset's shards, which all hold records of one kind. Those are numbered through the shards.
/// It keeps no file open. Any thread may use it.
class Catalog {
 public:
  /// Neighbouring records of one shard.
  struct Place {
    std::size_t shard = 0;
    std::uint64_t first = 0;
    std::uint64_t count = 0;
  };

  /// Checks every shard. The options and the runtime must outlive it.
  Catalog(const Source& source, const DatasetOptions& options, const Runtime& runtime);

  const std::vector<Field>& fields() const { return fields_; }
  std::uint64_t records() const { return bounds_.back(); }
  /// As stored, and never 0.
  std::uint64_t record_bytes() const { return record_bytes_; }
  std::uint64_t file_bytes() const { return file_bytes_; }
  /// Reading fewer bytes than this costs as much, for a checksum's block, a frame or a request.
  std::uint64_t least_read() const { return least_read_; }
  std::size_t shards() const { return shards_.size(); }
  bool is_remote() const { return is_url(shards_[0].location); }
  /// A checksum of how many records each shard has.
  std::uint32_t sizes_checksum() const { return sizes_checksum_; }
  /// A checksum of samples of each shard's records. It does not depend on names or dates.
  std::uint32_t contents_checksum() const { return contents_checksum_; }
  /// Tells a report whether what is read is verified, and why not.
  void describe(Tally& tally) const;

  /// From that record to the end of its shard.
  Place locate(std::uint64_t record) const;
  /// Throws unless the shard is as it was.
  std::unique_ptr<RecordFile> open(std::size_t shard) const;

 private:
  struct Listed {
    std::filesystem::path location;
    std::string version;
    std::uint64_t size = 0;
    RawLayout layout;  // used only if the file is raw
  };

  const DatasetOptions& options_;
  const Runtime& runtime_;
  std::vector<Listed> shards_;         // none is empty, unless it is the only one
  std::vector<std::uint64_t> bounds_;  // a shard's records lie between two of these
  std::vector<TensorInfo> stored_;
  std::vector<Field> fields_;
  std::uint64_t record_bytes_ = 0;
  std::uint64_t file_bytes_ = 0;
  std::uint64_t least_read_ = 0;
  std::uint32_t sizes_checksum_ = 0;
  std::uint32_t contents_checksum_ = 0;
  bool is_checked_ = true;
  std::optional<Reason> staleness_;
};

}  // namespace headrace
