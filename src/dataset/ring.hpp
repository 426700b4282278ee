// The ring buffer in which records wait for delivery, and the reads that fill it.
#pragma once

#include <memory>
#include <vector>

#include "dataset/catalog.hpp"
#include "dataset/order.hpp"
#include "dataset/rank_share.hpp"
#include "storage/descriptor_cache.hpp"
#include "table/row_transfer.hpp"

namespace headrace::dataset {

/// The open shards, by their index in the Catalog.
using ShardCache = storage::DescriptorCache<std::size_t, const RecordFile>;

/// Device memory for `capacity` records of each field. RecordGather describes the layout.
struct Ring {
  std::uint64_t capacity = 0;
  std::vector<Tensor> fields;
  /// For each place, the tokens after the record's first at which documents begin. Empty unless the
  /// options ask for documents. A read writes only its own places.
  mutable std::vector<std::vector<std::uint32_t>> documents;
};

/// One read, of the positions from `begin` up to `end`, into a Ring.
struct RingRead {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::vector<std::uint64_t> lasts;  ///< The last position of each run, if records overlap.
  std::vector<ShardCache::Handle> files;
  std::optional<table::RowTransfer> transfer;  // last, so that it drains first
};

/// Starts the reads of one pass. It is used by one thread. Its arguments must outlive it and its
/// reads.
class RingReader {
 public:
  /// `first` is the position at which the pass starts. Records delivered before it need no read.
  RingReader(const Catalog& catalog, const Order& order, const Ring& ring, std::uint64_t first);

  /// Whether another read may start while the reads in flight hold `held` files open.
  bool can_open_more_files(std::size_t held) const;
  /// Starts a read. It stops short of `end` rather than split a block or plan too many.
  std::unique_ptr<RingRead> start(std::uint64_t begin, std::uint64_t end,
                                  engine::Pipeline& pipeline, engine::ReportBuilder& report_builder,
                                  const engine::TransferConfig& transfer_config);

 private:
  struct Run {
    std::uint64_t position = 0;
    Catalog::ShardRange range;
    std::size_t file = 0;  // index in RingRead::files
  };

  bool can_open_all() const { return catalog_.shards() <= shards_.capacity(); }
  std::size_t max_files_per_read() const { return shards_.capacity() / (can_open_all() ? 1 : 4); }
  bool is_wanted(std::uint64_t position) const;
  Run run_at(std::uint64_t position) const;
  std::vector<Run> plan(RingRead& read, std::uint64_t end) const;
  std::size_t open_files(RingRead& read, std::span<Run> runs);
  void add_field(RingRead& read, std::span<const Run> runs, std::size_t field) const;
  void find_documents(const RecordFile& file, const Run& run) const;

  const Catalog& catalog_;
  const Order& order_;
  const Ring& ring_;
  const std::shared_ptr<RankShare> share_;
  ShardCache shards_;
  std::vector<std::size_t> file_of_shard_;  // the latest Run::file of each
  const std::uint64_t first_window_;
  std::vector<bool> is_wanted_;  // the undelivered records of the window in which a pass resumes
};

}  // namespace headrace::dataset
