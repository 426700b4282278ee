// TensorRead: a Selection on its way into tensors on one device. Every load is made of these.
#pragma once

#include <forward_list>
#include <optional>
#include <span>
#include <unordered_set>
#include <vector>

#include "engine/runtime.hpp"
#include "engine/transfer.hpp"
#include "headrace/load.hpp"
#include "model/checksum_verifier.hpp"
#include "model/pieces.hpp"

namespace headrace::model {

/// Where a read puts its tensors.
struct ReadDestination {
  DeviceId device;
  /// No byte is written before the work now queued on this stream has ended.
  Stream stream = nullptr;
  /// Supplies new tensors. Null leaves that to the device.
  std::shared_ptr<Allocator> allocator;
};

/// The options' `device`, or else the current GPU, with their `stream` and `allocator`.
ReadDestination destination_of(const LoadOptions& options);

/// What the reads of one job share. All of it must outlive them.
struct ReadContext {
  const ModelReader& model;
  const LoadOptions& options;  ///< Only `require`, `dtype` and `progress` apply.
  engine::ReportBuilder& report_builder;
};

/// The bytes that a model would take in the page cache. A file that is named as one of N shards
/// stands for all N, since libraries open a model's shards one by one.
std::uint64_t cache_footprint(const ModelReader& model);

/// One thread starts it. After that, any thread may wait, cancel or take. The destructor stops the
/// read and waits until nothing is being written.
class TensorRead {
 public:
  /// Throws if a file cannot be opened, or the required route is not available. Nothing moves yet.
  /// A tensor may be in the selection only once, since two items could share a checksum's block.
  TensorRead(const ReadContext& context, Selection selection, ReadDestination destination);

  /// Throws, before anything is allocated, if the device has no room for new tensors.
  void check_room();
  /// Starts reading into new tensors.
  void start();
  /// Starts reading into targets, one for each item, which have passed `check_fit`. Unless the
  /// options name a dtype, the wait for all items throws if a finite value overflowed its target.
  void start(std::vector<Tensor> targets);

  /// Returns when that item, or else every item, has been read and verified.
  void wait(std::optional<std::size_t> item = std::nullopt);
  /// Whether the read has ended or failed within that time.
  bool ends_within(std::chrono::milliseconds timeout) { return transfer_.ends_within(timeout); }
  void cancel() { transfer_.cancel(); }
  /// The tensor of an item that was waited for. Each may be taken once.
  Tensor take(std::size_t item) { return std::move(targets_[item]); }
  const Selection& selection() const { return selection_; }

 private:
  engine::TransferConfig transfer_config(Stream stream) const;
  void start_batches();
  std::size_t end_of_batch(std::size_t first) const;
  void allocate_until(std::size_t end);
  void add_item(PiecesByShard& all, std::size_t item);
  const TensorInfo& stored(std::size_t item) const;
  bool narrows(std::size_t item) const;
  void check_overflow() const;
  [[noreturn]] void fail_no_room(std::uint64_t free) const;

  const ReadContext context_;
  engine::Pipeline& pipeline_;
  const std::shared_ptr<Allocator> allocator_;
  const Selection selection_;
  std::unordered_set<const Shard*> shards_;  // those that are read
  std::vector<Tensor> targets_;
  std::vector<std::forward_list<ChecksumVerifier>> verifiers_;  // by item
  std::uint64_t started_bytes_ = 0;
  std::uint64_t decoder_bytes_ = 0;  // the most memory that decoding may take on the device
  bool allocates_first_ = false;
  bool allocates_on_host_ = false;
  std::shared_ptr<device::OverflowFlag> overflow_;  // null unless overflow is possible and an error
  engine::Transfer transfer_;  // last, so that it drains before the targets are freed
};

struct Allocated {
  std::vector<Tensor> tensors;
  bool is_from_allocator = false;
};

/// The most tensors of this size that one call of `allocate_tensors` puts into one allocation of
/// the device. An allocation on a GPU takes longer than filling a few megabytes.
std::uint64_t sharing_one_allocation(const device::Device& device, std::uint64_t bytes);

/// New tensors from the allocator, or from the device if there is no allocator or it declines.
/// Throws std::bad_alloc when memory is full.
Allocated allocate_tensors(std::span<const TensorInfo> wanted, Allocator* allocator,
                           device::Device& device);

/// Throws the error for a stored tensor that holds a value which `target` cannot represent.
[[noreturn]] void fail_overflow(const ModelReader& model, const TensorInfo& stored, DType target);

/// Makes the options' `progress` this thread's check for cancellation. Its arguments are the bytes
/// that the report has counted, and `total`.
CancelScope progress_scope(const ReadContext& context, std::uint64_t total);

}  // namespace headrace::model
