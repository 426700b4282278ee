// Reading ahead of a caller who takes a model's tensors one at a time.
//
// A run is a sequence of requests that follows one order of the items. During a run, the next items
// are read early, up to a window of bytes that nobody has asked for yet.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "model/tensor_read.hpp"
#include "util/fork.hpp"

namespace headrace::model {

/// Thread-safe. The model must outlive it, and the model's own report counts its reads.
class TensorPrefetcher {
 public:
  /// For a caller who takes the items in about their order, and may skip some. The window is
  /// `budget` from the first request on. No tensor may be in `items` twice.
  TensorPrefetcher(const ModelReader& model, Selection items, std::uint64_t budget);

  /// For a caller whose order is unknown. The items are the model's whole tensors, converted to the
  /// model's option `dtype`. A run begins when they are taken in name order or in file order. The
  /// window is never more than the run has consumed, so a caller who stops or skips wastes little.
  /// All such prefetchers on one device share the engine's scratch budget.
  TensorPrefetcher(const ModelReader& model, DeviceId device);

  TensorPrefetcher(const TensorPrefetcher&) = delete;
  TensorPrefetcher& operator=(const TensorPrefetcher&) = delete;
  ~TensorPrefetcher() { end_run(); }

  /// Returns a new tensor, which is read now unless it was read early for that destination and
  /// dtype. An unset `dtype` is the item's own. Later items are read early for this destination,
  /// and as the dtype that items of their dtype have most often been taken as.
  Tensor take(std::size_t item, const ReadDestination& destination,
              std::optional<DType> dtype = std::nullopt);

  /// Frees all that was read early, and reads no more early.
  void close();

 private:
  struct Order {
    /// The items by name, or else as they are listed.
    Order(const Selection& selection, bool by_name);

    std::vector<std::size_t> items;
    std::vector<std::size_t> positions;  // the inverse of `items`
  };

  /// An item whose read has started.
  struct Started {
    std::shared_ptr<TensorRead> read;
    std::size_t index = 0;  // in the read's selection
    bool is_early = false;
    DeviceId device;                       // set if it is early
    const Allocator* allocator = nullptr;  // set if it is early

    const TensorInfo& result() const { return read->selection().results[index]; }
  };

  Started claim(std::size_t item, const ReadDestination& destination, DType dtype);
  std::optional<Started> remove_early(std::size_t item);
  void follow_known_order(std::size_t item);
  void detect_order(std::size_t item, Stream stream);
  void top_up();
  Selection next_batch(std::uint64_t window, std::uint64_t batch_bytes);
  DType likely_dtype(std::size_t item) const;
  void add_item(Selection& selection, std::size_t item, DType dtype) const;
  void release(std::uint64_t bytes);
  void end_run();

  const ModelReader& model_;
  const Selection items_;
  const bool knows_order_;
  const std::uint64_t budget_;
  const std::vector<Order> orders_;  // those that a run may follow
  std::atomic<std::uint64_t> own_held_bytes_ = 0;
  std::atomic<std::uint64_t>& held_bytes_;  // by all the prefetchers that share the budget

  std::mutex mutex_;
  ReadDestination destination_;  // of the latest request
  std::optional<std::size_t> last_item_;
  std::map<DType, std::map<DType, std::size_t>> dtype_counts_;  // by an item's dtype, then as taken
  bool is_closed_ = false;

  const Order* order_ = nullptr;  // null between runs
  std::size_t frontier_ = 0;      // the first position in that order that has not started
  std::size_t run_length_ = 0;
  std::uint64_t run_bytes_ = 0;
  std::map<std::size_t, Started> early_;  // by item
  std::uint64_t early_bytes_ = 0;
};

/// Reads a selection of one item into a new tensor, and waits for it. The model's own report counts
/// the read.
Tensor read_tensor(const ModelReader& model, Selection selection,
                   const ReadDestination& destination);

}  // namespace headrace::model
