// An overlapped save copies some GPU tensors, the *deferred* ones, on a side stream while the
// caller's stream goes on. The caller promises not to change them meanwhile. So that a broken
// promise never stores a torn tensor, their checksums are computed on the caller's stream at the
// call, and compared with those of the written files before the commit.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "checkpoint/memory_sums.hpp"
#include "checkpoint/snapshot.hpp"
#include "headrace/save.hpp"

namespace headrace::checkpoint {

struct OverlapRequest {
  /// The tensors that may be deferred. All of the save's GPU tensors must be on one GPU.
  std::set<std::string> names;
  /// Returns the side stream, having made it wait for the work now queued on the caller's.
  std::function<Stream()> side_stream;
};

/// The part of an overlapped save that runs on the caller's stream: the checksums, and a snapshot
/// of the GPU tensors that are not deferred.
class Overlap {
 public:
  /// Takes the tensors of its own snapshot out of `tensors`. The rest are for a snapshot on the
  /// side stream. Returns null, and takes none, if that would gain nothing.
  static std::unique_ptr<Overlap> start(std::vector<SaveTensor>& tensors,
                                        const std::set<std::string>& names,
                                        const SaveOptions& options);
  Overlap(const Overlap&) = delete;
  Overlap& operator=(const Overlap&) = delete;

  Snapshot& snapshot() { return *snapshot_; }
  /// Throws if a written file holds a deferred tensor with other values than it had at the call.
  void check_unchanged(const storage::Location& file);

 private:
  explicit Overlap(Engine engine) : engine_(std::move(engine)) {}

  const Engine engine_;
  engine::ReportBuilder report_builder_;
  std::optional<Snapshot> snapshot_;
  std::unordered_map<std::string, std::size_t> deferred_;  // each one's index among the sums
  std::optional<MemorySums> sums_;
};

/// Does ahead of time what slows the first snapshot of this many bytes on a GPU: it pins the
/// memory, starts the pipelines and loads the checksum kernel. It can be cancelled.
void prepare_snapshot(DeviceId gpu, std::uint64_t bytes, Runtime& runtime);

}  // namespace headrace::checkpoint
