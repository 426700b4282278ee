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
  /// The dtype that the files hold. For raw files, unset means the dtype of `conversion`.
  std::optional<DType> dtype;
  std::uint64_t header = 0;   ///< The bytes before the first record of each raw file.
  std::uint64_t overlap = 0;  ///< How much of its first dimension a record shares with the next.
  bool drop_partial = false;  ///< Leaves out what follows a file's last whole record.
};

/// How stored elements are converted: `(element - mean) / std` in F32, and then to `dtype`.
struct Conversion {
  std::optional<DType> dtype;
  std::vector<float> mean;  ///< `mean` and `std` each have no value, one, or one per channel.
  std::vector<float> std;
  /// An axis of a record; a negative one counts from the end. Unset means the only axis that has as
  /// many entries as `mean` or `std`.
  std::optional<std::int64_t> channel_axis;
};

struct DatasetOptions {
  /// Unset means the current GPU.
  std::optional<DeviceId> device;
  bool shuffle = false;  ///< With a `shuffle_block_bytes` of 1, it is Python's shuffle="full".
  std::uint64_t seed = 0;
  /// If unset, `rank` and `world_size` come from `set_group`, or else from RANK and WORLD_SIZE in
  /// the environment, or else are 0 and 1.
  std::optional<std::uint64_t> rank;
  std::optional<std::uint64_t> world_size;
  /// Leaves out a last batch that would be short.
  bool drop_last = false;
  /// Lets a batch take as many records as are ready, up to this. The size then depends on timing.
  std::optional<std::uint64_t> largest_batch;

  std::optional<RecordCut> cut;
  /// For records with several fields, only `dtype` may be set. It then applies only to the float
  /// fields if it is a float, and only to the integer fields if it is an integer.
  Conversion conversion;
  /// Conversions by field name, which override `conversion`.
  std::map<std::string, Conversion> conversions;

  /// If not empty, one for each path of the shards: that source's share of each epoch's records.
  std::vector<double> weights;
  /// Adds two tensors to each batch of tokens: `cu_seqlens`, the I32 offsets in the flattened batch
  /// at which documents begin, and then its size; and `max_seqlen`, an I64 scalar on the host.
  bool documents = false;
  /// The token that ends each document, for shards that do not say where documents begin.
  std::optional<std::uint64_t> end_token;

  /// The size of a block, whose neighbouring records are read together when they are shuffled.
  /// Blocks of one record make a true permutation. Unset means what a loaded state used, or else
  /// what docs/datasets.md says.
  std::optional<std::uint64_t> shuffle_block_bytes;
  /// The size of a shuffle window, whose blocks' records are permuted together. Unset means 256
  /// MiB, or what a loaded state used.
  std::optional<std::uint64_t> shuffle_window_bytes;
  /// The most bytes on the device for records that are read ahead. Unset means 512 MiB or three
  /// windows, or more where batches are large or the shards lie on many drives.
  std::optional<std::uint64_t> memory_budget;

  /// `verify`, `require`, `engine` and `allocator` are as in LoadOptions.
  Verify verify = Verify::automatic;
  std::optional<Route> require;
  std::optional<Engine> engine;
  std::shared_ptr<Allocator> allocator;
  /// Called on a waiting thread about 20 times a second. Throw from it to end the wait.
  std::function<void()> poll;
};

/// The report of one pass over an epoch. `bytes` is counted before conversion.
struct DatasetReport : Report {
  std::uint64_t batches = 0;
  std::uint64_t records = 0;
  double wait_seconds = 0;           ///< The consumer waited and its stream was idle.
  double compute_seconds = 0;        ///< The rest of `seconds`.
  double io_seconds = 0;             ///< At least one read was in flight.
  double overlap_factor = 0;         ///< (compute + I/O - wall) / min(compute, I/O), from 0 to 1.
  std::string limit;                 ///< "storage" or "compute", whichever took longer.
  std::uint64_t prefetch_bytes = 0;  ///< The current read-ahead distance.
  std::uint64_t read_bytes = 0;      ///< The current size of one read.

  /// Includes the keys of Report::to_json.
  std::string to_json() const;  // NOLINT(bugprone-derived-method-shadowing-base-method)
};

/// A dataset's position in its epoch, and what its order depends on. It is equal on every rank.
using DatasetState = std::map<std::string, std::uint64_t>;

/// Only one thread at a time may take batches, set the epoch or load a state. Any thread may call
/// the other methods meanwhile.
class Dataset {
 public:
  /// Checks every shard. Each path is a file, a folder or a glob, and may be a URL.
  Dataset(const Source& shards, std::uint64_t batch_size, DatasetOptions options = {});
  Dataset(Dataset&&) noexcept;
  Dataset& operator=(Dataset&&) noexcept;
  ~Dataset();

  /// The tensors of one record as they are delivered, sorted by name. An array's field has no name.
  /// With `documents`, the two further tensors of a batch follow, and that field is "tokens".
  const std::vector<TensorInfo>& fields() const;
  /// The number of batches in a whole epoch of one rank. With `largest_batch` it is an upper bound.
  std::uint64_t batches() const;

  /// Returns a tensor for each field, or nothing at the end of the epoch; the call after that
  /// starts the next epoch. Tensors from an allocator are ready for the next work on `stream`, and
  /// others when this returns. After a failed read, every call throws until `stop`.
  std::vector<Tensor> next(Stream stream = nullptr);
  /// Ends the pass, and frees its memory, threads and files. `state_dict` keeps its position.
  void stop();

  // The next six methods stop a running pass.

  /// Moves to where the next pass begins, as `next` does after `stop`: a state that was just
  /// loaded, the next epoch if the last batch was taken, or else the start of this epoch.
  void rewind();
  /// Setting the epoch of a state that was just loaded keeps the position in it.
  void set_epoch(std::uint64_t epoch);
  /// Sets this process's rank, for a group that was created without RANK and WORLD_SIZE.
  void set_group(std::uint64_t rank, std::uint64_t world_size);
  /// Makes this dataset one of several copies that divide the rank's batches. Each pass then starts
  /// a new epoch, whether or not the last one finished.
  void set_worker(std::uint64_t worker, std::uint64_t workers);
  /// Moves to the position that the workers have reached together. `start` is their state before
  /// they divided the batches. `workers` has each one's state, which is empty if that worker took
  /// no batch. Worker `next` would give the next batch.
  void follow_workers(const DatasetState& start, const std::vector<DatasetState>& workers,
                      std::uint64_t next);
  /// The state may be of any world size. The ranks then share what remained of its epoch.
  void load_state_dict(const DatasetState& state);
  /// Throws if `load_state_dict` would, and changes nothing.
  void check_state_dict(const DatasetState& state) const;

  DatasetState state_dict() const;

  /// The report of the running pass, or else of the latest one.
  DatasetReport report() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace headrace
