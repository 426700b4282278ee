#pragma once

#include <forward_list>
#include <functional>
#include <optional>
#include <vector>

#include "check.hpp"
#include "headrace/load.hpp"
#include "model.hpp"
#include "pieces_by_shard.hpp"
#include "selection.hpp"
#include "transfer.hpp"

namespace headrace {

/// What the fills of one job share. All of it must outlive them.
struct FillContext {
  const Model& model;
  const LoadOptions& options;
  Tally& tally;
};

/// A selection being read into tensors on one device. Every job is made of these.
class Fill {
 public:
  /// Throws if a file cannot be opened, or the required route is not available. Nothing moves yet.
  Fill(const FillContext& context, Pipeline& pipeline, Selection selection, Stream stream);

  /// Starts filling new tensors.
  void start(const Poll& poll);
  /// Starts filling checked targets, one for each part. Unless the options name a dtype, the wait
  /// for all parts throws if a finite value was too large for its target's dtype.
  void start(std::vector<Tensor> targets, const Poll& poll);

  /// Returns when that part, or else every part, is filled.
  void wait(const Poll& poll, std::optional<std::size_t> part = std::nullopt);
  bool ends_within(std::chrono::milliseconds patience) { return transfer_.ends_within(patience); }
  void cancel() { transfer_.cancel(); }
  /// A filled part's tensor. Each may be taken once, by any thread.
  Tensor take(std::size_t part) { return std::move(targets_[part]); }
  const Selection& selection() const { return selection_; }

  /// Throws, before anything is allocated, if the device has no room for new tensors.
  void check_room();

 private:
  void start_batches(const Poll& poll);
  std::size_t end_of_batch(std::size_t first) const;
  void allocate_until(std::size_t end);
  void append_pieces(PiecesByShard& all, std::size_t part);
  bool narrows(std::size_t part) const;
  void check_overflow() const;
  [[noreturn]] void fail_no_room(std::uint64_t free) const;

  const FillContext context_;
  Device& device_;
  const Selection selection_;
  std::vector<Tensor> targets_;
  std::vector<std::forward_list<Check>> checks_;  // by part
  std::uint64_t started_bytes_ = 0;
  std::uint64_t decoder_bytes_ = 0;  // the most that decoding may take on the device
  bool allocates_first_ = false;
  std::shared_ptr<OverflowFlag> overflow_;  // null unless overflow is possible and an error
  Transfer transfer_;                       // last, so that it drains before the targets are freed
};

/// Throws the error for a stored tensor that holds a value which `target` cannot represent.
[[noreturn]] void fail_overflow(const Model& model, const TensorInfo& stored, DType target);
/// The options' device, or the current GPU.
DeviceId device_of(const LoadOptions& options);
/// Reports the tally's bytes, out of `total`, to the options' `progress`.
Poll progress_poll(const FillContext& context, std::uint64_t total);

}  // namespace headrace
