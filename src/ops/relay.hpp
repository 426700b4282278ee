#pragma once

#include <deque>

#include "runtime.hpp"
#include "staging_memory.hpp"
#include "transfer.hpp"

namespace headrace {

/// Passes whole objects through a ring of host buffers, as large as the engine's pinned budget.
/// Reads and writes are transfers like any other, and overlap.
class Relay {
 public:
  explicit Relay(Runtime& runtime);

  /// With no destination the bytes are only read. One that is given is left to be synced.
  /// With the source's `frames`, what passes is the tensors that they decode to.
  void run(Store& source, Store* destination, const Poll& poll, const Frames* frames = nullptr);

  std::uint64_t bytes_read() const { return reads_.bytes(); }
  /// Of the reads; or of the writes, where only those went to a server.
  Report report() const;

 private:
  Piece piece_of(std::uint64_t leg, Extent all) const;

  Pipeline& pipeline_;
  const std::uint64_t leg_size_;
  const std::uint64_t legs_;
  const StagingMemory ring_;
  Tally reads_;
  Tally writes_;
};

}  // namespace headrace
