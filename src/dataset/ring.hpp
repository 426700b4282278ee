// The ring buffer in which records wait for delivery, and the reads that fill it.
#pragma once

#include <forward_list>
#include <memory>
#include <vector>

#include "dataset/catalog.hpp"
#include "dataset/order.hpp"
#include "engine/transfer.hpp"
#include "model/checksum_verifier.hpp"
#include "storage/descriptor_cache.hpp"

namespace headrace::dataset {

/// The open shards, by their index in the Catalog.
using ShardCache = storage::DescriptorCache<std::size_t, const RecordFile>;

/// Device memory for `capacity` records of each field. RecordGather describes the layout.
struct Ring {
  std::uint64_t capacity = 0;
  std::vector<Tensor> fields;
};

/// One read, of the positions from `begin` up to `end`, into a Ring.
struct RingRead {
  /// Waits for the read and its checksums. Throws if either fails.
  void wait();

  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::vector<std::uint64_t> lasts;  ///< The last position of each run, if records overlap.
  std::vector<ShardCache::Handle> files;
  std::forward_list<model::ChecksumVerifier> checks;
  std::optional<engine::Transfer> transfer;  // last, so that it drains first
};

/// Starts the reads of one pass. It is used by one thread. Its arguments must outlive it and its
/// reads.
class RingReader {
 public:
  /// `first` is the position at which the pass starts. Records delivered before it need no read.
  RingReader(const Catalog& catalog, const Order& order, const Ring& ring, std::uint64_t first);

  /// Whether another read may start while the reads in flight hold `held` files open.
  bool can_open_more_files(std::size_t held) const;
  /// Starts a read. It stops short of `end` rather than split a block or open too many files.
  std::unique_ptr<RingRead> start(std::uint64_t begin, std::uint64_t end,
                                  engine::Pipeline& pipeline, engine::ReportBuilder& report_builder,
                                  const engine::TransferConfig& transfer_config);

 private:
  struct Run {
    std::uint64_t position = 0;
    Catalog::ShardRange range;
    std::size_t file = 0;  // index in RingRead::files
  };

  std::size_t max_files_per_read() const { return shards_.capacity() / 4; }
  bool is_wanted(std::uint64_t position) const;
  Run run_at(std::uint64_t position) const;
  void add(RingRead& read, const Run& run) const;

  const Catalog& catalog_;
  const Order& order_;
  const Ring& ring_;
  ShardCache shards_;
  const std::uint64_t first_window_;
  std::vector<bool> is_wanted_;  // the undelivered records of the window in which a pass resumes
};

}  // namespace headrace::dataset
