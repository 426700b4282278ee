// Snapshot: a save's copy of the tensors, which lets the caller change them during the save.
// The copies end in *stages*, each twice as large as the one before, so that writing starts early.
#pragma once

#include <deque>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/save_tensor.hpp"
#include "device/fence_set.hpp"
#include "device/slab_pool.hpp"
#include "engine/report_builder.hpp"
#include "engine/runtime.hpp"
#include "headrace/codec.hpp"

namespace headrace::checkpoint {

/// Lays out the tensors of one device end to end in the equal slabs of one pool. It holds the slabs
/// until it is destroyed.
class SlabWriter {
 public:
  SlabWriter(device::SlabPool& pool, device::Device& device) : pool_(pool), device_(device) {}

  /// Reserves room for a tensor, and returns the pieces of its copy. Unset if it does not all fit.
  std::optional<std::vector<device::Piece>> add(const SaveTensor& tensor,
                                                engine::ReportBuilder& report_builder);
  /// Reserves room for a frame within one slab, and says whether that starts the slab. The caller
  /// fills it. Empty if the slabs have run out.
  std::pair<std::span<std::byte>, bool> take(std::uint64_t size,
                                             engine::ReportBuilder& report_builder);
  device::Device& device() const { return device_; }
  /// The stage of the latest tensor.
  std::size_t last_stage() const;
  /// One stage's copies, to pass to Device::capture.
  std::span<const device::Capture> captures(std::size_t stage) const;

 private:
  std::size_t first_slab_of(std::size_t stage) const;
  bool extend_to(std::uint64_t end, engine::ReportBuilder& report_builder);

  device::SlabPool& pool_;
  device::Device& device_;
  std::vector<std::shared_ptr<const device::Slab>> slabs_;
  std::vector<device::Capture> captures_;  // one for each slab
  std::uint64_t end_ = 0;
  bool is_refused_ = false;
};

/// Each tensor is copied to its own GPU if the budget allows, or else to host memory. One that fits
/// in neither is "streamed": it is not copied, and the save reads it from the caller's memory.
/// With the codec `ans`, a GPU encodes its tensors on their way to host memory.
class Snapshot {
 public:
  /// Queues the copies after the work on `stream`. If there is too little room, it first waits for
  /// earlier saves to free theirs. It waits for the tensors that are encoded, since only their
  /// sizes tell how much memory they need. The runtime must outlive the snapshot.
  Snapshot(Runtime& runtime, std::vector<SaveTensor> sources, Stream stream,
           std::optional<Codec> codec, engine::ReportBuilder& report_builder);
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  /// Whether no tensor is streamed.
  bool is_whole() const { return !bytes_.contains(streamed); }
  /// The bytes in each kind of memory, for the report's `snapshot`.
  const std::map<std::string, std::uint64_t>& bytes() const { return bytes_; }
  /// A tensor may be read once `wait` has passed its stage.
  const std::vector<SaveTensor>& tensors() const { return tensors_; }
  /// Another thread may wait for these while `wait` runs.
  std::span<const std::shared_future<void>> stages() const { return passed_; }
  /// Waits for the copies, and returns the tensors to write.
  const std::vector<SaveTensor>& wait();

 private:
  static constexpr const char* streamed = "streamed";

  struct Stage {
    device::FenceSet fences;
    std::promise<void> passed;
  };

  SlabWriter& writer_for(Runtime& runtime, DeviceId source, DeviceId memory);
  bool place(Runtime& runtime, SaveTensor& tensor, DeviceId memory,
             engine::ReportBuilder& report_builder);
  void lay_out(Runtime& runtime, Stream stream, bool encodes,
               engine::ReportBuilder& report_builder);
  void capture(Runtime& runtime, Stream stream);

  std::vector<SaveTensor> sources_;
  std::vector<SaveTensor> tensors_;
  // By the ordinals of the source's device and of the device that holds the copy.
  std::map<std::pair<int, int>, SlabWriter> writers_;
  std::map<std::string, std::uint64_t> bytes_;
  std::vector<std::shared_future<void>> passed_;
  std::deque<Stage> stages_;  // yet to pass; last, so that copies end before their memory is freed
};

}  // namespace headrace::checkpoint
