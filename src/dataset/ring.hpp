// The memory in which a pass's records wait, and the reads that fill it.
#pragma once

#include <forward_list>
#include <memory>
#include <vector>

#include "check.hpp"
#include "open_shards.hpp"
#include "order.hpp"
#include "transfer.hpp"

namespace headrace {

/// Room on a device for `capacity` records of each field, laid out as RecordGather says.
struct Ring {
  std::uint64_t capacity = 0;
  std::vector<Tensor> fields;
};

/// The records of some positions, on their way into a ring.
struct RingRead {
  /// Throws unless they have all come.
  void wait();

  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::vector<std::uint64_t> lasts;  ///< Of its runs, where records overlap.
  std::vector<OpenShards::File> files;
  std::forward_list<Check> checks;
  std::optional<Transfer> transfer;  // last, so that it drains first
};

/// Starts reads for one pass, on one thread. All that it is given must outlive it and them.
class RingReader {
 public:
  /// The records that are delivered before position `first` are not read.
  RingReader(const Catalog& catalog, const Order& order, const Ring& ring, std::uint64_t first);

  /// Whether another read may start while those in flight hold this many files.
  bool has_files_to_spare(std::size_t held) const;
  /// It ends sooner where it would cut a block, or need too many files.
  std::unique_ptr<RingRead> start(std::uint64_t begin, std::uint64_t end, Pipeline& pipeline,
                                  Tally& tally, const Terms& terms);

 private:
  struct Run {
    std::uint64_t position = 0;
    Catalog::Place place;
    std::size_t file = 0;  // in its read
  };

  std::size_t most_files_of_a_read() const { return shards_.capacity() / 4; }
  bool is_wanted(std::uint64_t position) const;
  Run run_at(std::uint64_t position) const;
  void add(RingRead& read, const Run& run) const;

  const Catalog& catalog_;
  const Order& order_;
  const Ring& ring_;
  OpenShards shards_;
  const std::uint64_t first_window_;
  std::vector<bool> is_wanted_;  // from there on, where a pass resumes within it
};

}  // namespace headrace
