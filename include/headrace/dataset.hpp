// Batches of training data, from shards of records.
//
//   headrace::Dataset data("tokens/*.npy", 64, {.shuffle = true});
//   for (auto batch = data.next(stream); !batch.empty(); batch = data.next(stream)) {
//     train(batch[0]);
//   }
//
// docs/datasets.md describes the shards, the order and the report.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/load.hpp"

namespace headrace {

/// How a raw file, or a .npy file of one dimension, is cut into records.
struct RecordCut {
  Shape shape;
  /// What the files hold. For raw ones, unset means the dtype of the options' `conversion`.
  std::optional<DType> dtype;
  std::uint64_t header = 0;   ///< The bytes before the first record of each raw file.
  std::uint64_t overlap = 0;  ///< How much of its first dimension a record shares with the next.
  bool drop_partial = false;  ///< Leaves out what follows a file's last whole record.
};

/// What becomes of stored elements: `(element - mean) / std` in F32, and then `dtype`.
struct Conversion {
  std::optional<DType> dtype;
  std::vector<float> mean;  ///< Each has no value, one, or one for every channel.
  std::vector<float> std;
  /// Of a record; a negative one counts from the end. Unset means the only one of that size.
  std::optional<std::int64_t> channel_axis;
};

struct DatasetOptions {
  /// Unset means the current GPU.
  std::optional<DeviceId> device;
  bool shuffle = false;
  std::uint64_t seed = 0;
  /// Unset, these come from `set_group`, or else from RANK and WORLD_SIZE in the environment, or
  /// else are 0 and 1.
  std::optional<std::uint64_t> rank;
  std::optional<std::uint64_t> world_size;
  /// Leaves out a last batch that would be short.
  bool drop_last = false;
  /// Lets a batch take as many records as are ready, up to this. The size then depends on timing.
  std::optional<std::uint64_t> largest_batch;

  std::optional<RecordCut> cut;
  /// Among several fields, it takes only a dtype, which applies to the floats or to the integers.
  Conversion conversion;
  /// By the field's name, instead of that.
  std::map<std::string, Conversion> conversions;

  /// The most bytes of neighbouring records that stay together when they are shuffled. Unset means
  /// 320 KB, or what a loaded state used.
  std::optional<std::uint64_t> shuffle_block_bytes;
  /// The bytes of such blocks whose records are then mixed.
  std::uint64_t shuffle_window_bytes = 128'000'000;
  /// The most bytes on the device for records that are read ahead. Unset means 512 MiB, or more
  /// where batches or windows are large.
  std::optional<std::uint64_t> memory_budget;

  /// These four are as in LoadOptions.
  Verify verify = Verify::automatic;
  std::optional<Route> require;
  std::optional<Engine> engine;
  std::shared_ptr<Allocator> allocator;
  /// Called on a waiting thread about 20 times a second. Throw from it to end the wait.
  std::function<void()> poll;
};

/// What one pass over an epoch did. Its `bytes` are those read, before any conversion.
struct DatasetReport : Report {
  std::uint64_t batches = 0;
  std::uint64_t records = 0;
  double wait_seconds = 0;           ///< In which the consumer waited, and its stream had no work.
  double compute_seconds = 0;        ///< The rest of `seconds`.
  double io_seconds = 0;             ///< In which something was being read.
  double overlap_factor = 0;         ///< (compute + I/O - wall) / min(compute, I/O), from 0 to 1.
  std::string limit;                 ///< "storage" or "compute", whichever took longer.
  std::uint64_t prefetch_bytes = 0;  ///< How far ahead it reads by now,
  std::uint64_t read_bytes = 0;      ///< and how much at a time.

  /// With a Report's keys too.
  std::string to_json() const;  // NOLINT(bugprone-derived-method-shadowing-base-method)
};

/// Where a dataset is in its epoch, and what its order depends on. Every rank has the same.
using DatasetState = std::map<std::string, std::uint64_t>;

/// One thread at a time takes batches, sets the epoch or restores. Any may call the rest meanwhile.
class Dataset {
 public:
  /// Checks every shard. Each path is a file, a folder or a glob, and may be a URL.
  Dataset(const Source& shards, std::uint64_t batch_size, DatasetOptions options = {});
  Dataset(Dataset&&) noexcept;
  Dataset& operator=(Dataset&&) noexcept;
  ~Dataset();

  /// One record's tensors as they are delivered, in name order. That of an array has no name.
  const std::vector<TensorInfo>& fields() const;
  /// In one epoch of one rank; with `largest_batch`, at most.
  std::uint64_t batches() const;

  /// A tensor for each field, or none at the end of the epoch; the call after that starts the next
  /// epoch. Tensors from an allocator are filled by the next work on `stream`, and others
  /// before this returns. A failed read is thrown until `stop`.
  std::vector<Tensor> next(Stream stream = nullptr);
  /// Ends the pass, and frees its memory, threads and files. Its state still says how far it came.
  void stop();

  // These five stop the pass.

  /// Moves to where the next pass begins, as `next` does after `stop`: a state that was just
  /// loaded, the next epoch if the last batch was taken, or else the start of this epoch.
  void rewind();
  /// Setting the epoch that was just restored keeps the place in it.
  void set_epoch(std::uint64_t epoch);
  /// Gives this process's place in a group that was made without RANK and WORLD_SIZE.
  void set_group(std::uint64_t rank, std::uint64_t world_size);
  /// Makes this one of several copies that divide the rank's batches. Each of its passes then takes
  /// a new epoch, finished or not.
  void set_worker(std::uint64_t worker, std::uint64_t workers);
  void load_state_dict(const DatasetState& state);

  DatasetState state_dict() const;

  /// Of the pass that is running, or else of the latest.
  DatasetReport report() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace headrace
