// Loading models.
//
//   auto model = headrace::load("model.safetensors");  // onto the current GPU
//   const std::byte* weights = model.tensors.at("lm_head.weight").memory.data;
//
// Every job returns only when its bytes have been written, so any stream may then use them. When
// one throws, nothing is still being written.
#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/engine.hpp"
#include "headrace/report.hpp"
#include "headrace/tensor.hpp"

namespace headrace {

/// A safetensors, packed, PyTorch or GGUF file, an index of shards, a checkpoint's manifest, a
/// folder that holds one of those, or a list. Each may be a URL: http://, https://, s3:// or hf://.
class Source {
 public:
  template <std::convertible_to<std::filesystem::path> Path>
  Source(const Path& path) : paths_{std::filesystem::path(path)} {}
  Source(std::vector<std::filesystem::path> paths) : paths_(std::move(paths)) {}

  const std::vector<std::filesystem::path>& paths() const { return paths_; }

 private:
  std::vector<std::filesystem::path> paths_;
};

/// A cudaStream_t. Null is the default stream.
using Stream = void*;

using Metadata = std::map<std::string, std::string>;

/// Supplies the memory of new tensors. It is called only on the thread that asked for them.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// One region for each tensor, of at least its bytes(); or none, to leave them to Headrace.
  /// A job asks in batches, so that the first tensors fill while later ones are allocated.
  /// Throws std::bad_alloc when full.
  virtual std::vector<Region> allocate(std::span<const TensorInfo> tensors) = 0;
  /// Sees all of a load before anything is allocated, and may throw to refuse it.
  virtual void admit(std::span<const TensorInfo> /*tensors*/) {}
  /// Bytes that the allocator could hand out although the device counts them as used.
  virtual std::uint64_t reusable_bytes() { return 0; }
};

enum class Verify : std::uint8_t {
  /// Checks checksums where there are any. If another program rewrote a file and kept the old ones,
  /// the load reports that and skips them. A checkpoint's files must have checksums.
  automatic,
  always,  ///< A source without checksums is an error.
  never,
};

struct LoadOptions {
  /// Where new tensors go. Unset means the current GPU.
  std::optional<DeviceId> device;
  /// Converts floating-point tensors of 8 bits or more, rounding as PyTorch does.
  std::optional<DType> dtype;
  /// Names or globs to load; unset means all. One that matches nothing is an error.
  std::optional<std::vector<std::string>> names;
  /// Where set, only the names that it accepts are loaded.
  std::function<bool(const std::string& name)> filter;
  /// The slice to load of each tensor named here: one Slice for each leading dimension.
  std::map<std::string, std::vector<Slice>> slices;
  Verify verify = Verify::automatic;
  /// Sends every byte by this route, or fails.
  std::optional<Route> require;
  /// No byte is written before the work now queued on this stream has ended. For host memory, null
  /// means no stream; name the default one there as cudaStreamLegacy.
  Stream stream = nullptr;
  /// Unset means Engine::shared().
  std::optional<Engine> engine;
  /// Unset means one cudaMalloc or host allocation for each tensor.
  std::shared_ptr<Allocator> allocator;
  /// Called on the waiting thread about 20 times a second. Throw from it to cancel the job.
  /// The total is 0 while headers are read.
  std::function<void(std::uint64_t bytes_done, std::uint64_t bytes_total)> progress;
};

struct Loaded {
  std::map<std::string, Tensor> tensors;
  Metadata metadata;
  Report report;
};

/// Loads tensors into new memory.
Loaded load(const Source& source, const LoadOptions& options = {});

/// Fills existing tensors, on whichever devices they are. The options `device`, `dtype` and
/// `allocator` do not apply: floating-point tensors are converted to their target's dtype.
///
/// Targets may be strided, and may share memory; one whose memory is filled under another name is
/// not missing. Targets that share memory must get equal values there. With `strict`, a missing or
/// unexpected name is an error; without, some name must still match. All that, and shapes and
/// dtypes, are checked before any target is written; checksums only afterwards.
Report load_into(const std::map<std::string, Tensor>& targets, const Source& source,
                 const LoadOptions& options = {}, bool strict = true);

/// Reads all of a source, and throws unless it has checksums and matches them. It needs no GPU and
/// keeps nothing. Only the options `require`, `engine` and `progress` apply.
Report verify(const Source& source, const LoadOptions& options = {});

}  // namespace headrace
