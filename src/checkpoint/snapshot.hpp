// Snapshot: a save's copy of the tensors, which lets the caller change them during the save.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "checkpoint/save_tensor.hpp"
#include "checkpoint/slab_writer.hpp"
#include "engine/runtime.hpp"

namespace headrace::checkpoint {

/// Each tensor is copied to its own GPU if the budget allows, or else to host memory. One that fits
/// in neither is "streamed": it is not copied, and the save reads it from the caller's memory.
class Snapshot {
 public:
  /// Queues the copies after the work on `stream`. If there is too little room, it first waits for
  /// earlier saves to free theirs. The runtime must outlive the snapshot.
  Snapshot(Runtime& runtime, std::vector<SaveTensor> sources, Stream stream,
           engine::ReportBuilder& report_builder);
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  ~Snapshot();

  /// Whether no tensor is streamed.
  bool is_whole() const { return !bytes_.contains(streamed); }
  /// The bytes in each kind of memory, for the report's `snapshot`.
  const std::map<std::string, std::uint64_t>& bytes() const { return bytes_; }
  /// Waits for the copies, and returns the tensors to write.
  const std::vector<SaveTensor>& wait();

 private:
  static constexpr const char* streamed = "streamed";

  void lay_out(Runtime& runtime, engine::ReportBuilder& report_builder);
  void capture(Runtime& runtime, Stream stream);
  void wait_for_fences();
  void drain() noexcept;

  std::vector<SaveTensor> sources_;
  std::vector<SaveTensor> tensors_;
  // By the ordinals of the source's device and of the device that holds the copy.
  std::map<std::pair<int, int>, SlabWriter> writers_;
  std::map<std::string, std::uint64_t> bytes_;
  std::vector<std::unique_ptr<device::Fence>> fences_;
};

}  // namespace headrace::checkpoint
