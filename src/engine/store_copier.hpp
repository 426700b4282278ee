#pragma once

#include "engine/host_ring.hpp"

namespace headrace::engine {

/// Copies whole files between stores, through a HostRing.
class StoreCopier {
 public:
  explicit StoreCopier(Runtime& runtime) : ring_(runtime) {}

  /// With no destination the source is only read. The caller must sync a destination. With the
  /// source's `frames`, only the tensors' bytes are copied, unpacked. It can be cancelled.
  void run(storage::Store& source, storage::Store* destination,
           const codec::Frames* frames = nullptr);

  std::uint64_t bytes_read() const { return reads_.bytes(); }
  /// The report of the reads; or of the writes, if only those went to a server.
  Report report() const;

 private:
  HostRing ring_;
  ReportBuilder reads_;
  ReportBuilder writes_;
};

}  // namespace headrace::engine
