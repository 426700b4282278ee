#pragma once

#include <deque>

#include "device/staging_memory.hpp"
#include "engine/runtime.hpp"
#include "engine/transfer.hpp"

namespace headrace::engine {

/// Copies whole files between stores through a ring of host buffers, as large as the engine's
/// pinned budget. Each block of the ring is read and written by ordinary transfers, which overlap.
class StoreCopier {
 public:
  explicit StoreCopier(Runtime& runtime);

  /// With no destination the source is only read. The caller must sync a destination. With the
  /// source's `frames`, only the tensors' bytes are copied, unpacked. It can be cancelled.
  void run(storage::Store& source, storage::Store* destination,
           const codec::Frames* frames = nullptr);

  std::uint64_t bytes_read() const { return reads_.bytes(); }
  /// The report of the reads; or of the writes, if only those went to a server.
  Report report() const;

 private:
  device::Piece piece_of(std::uint64_t block, Extent all) const;

  Pipeline& pipeline_;
  const std::uint64_t block_size_;
  const std::uint64_t ring_blocks_;
  const device::StagingMemory ring_;
  ReportBuilder reads_;
  ReportBuilder writes_;
};

}  // namespace headrace::engine
