// Saving safetensors files, with checksums. A save is whole or absent, and durable once it ends.
//
//   headrace::Save save = headrace::save_async(tensors, "model.safetensors", {.stream = stream});
//   ...                                    // work on that stream may change the tensors at once
//   headrace::Report report = save.result();
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "headrace/codec.hpp"
#include "headrace/load.hpp"

namespace headrace {

struct SaveOptions {
  Metadata metadata;
  /// If set, the path is a folder, which gets an index and shards with at most this many bytes of
  /// tensors each. A larger tensor gets a shard to itself.
  /// The save creates the folder and replaces its model. It removes "model.safetensors", and those
  /// shards of earlier saves that no JSON file there names. Shards get new names in each save.
  std::optional<std::uint64_t> max_shard_size;
  /// Sends every byte by this route, or fails. Partial blocks are exempt.
  std::optional<Route> require;
  /// The tensors are saved as the work now queued on this stream leaves them. If all the tensors
  /// are on the host, null means no stream.
  Stream stream = nullptr;
  /// Unset means Engine::shared().
  std::optional<Engine> engine;
  /// Called about 20 times a second while the call blocks. Throw from it to cancel the save.
  std::function<void(std::uint64_t bytes_done, std::uint64_t bytes_total)> progress;
  /// If set, the files are packed: compressed with this codec. Unset writes plain safetensors.
  std::optional<Codec> codec;
};

struct PendingSave;

/// A handle to a background save. The save continues if the handle is dropped, and ends before the
/// process exits normally. Copies refer to the same save, and any thread may use them.
///
/// A `poll` is called about 20 times a second. Throwing from it ends the wait, but not the save.
class Save {
 public:
  /// Waits until the tensors are no longer read, so that any stream may change or free them.
  void wait_staged(const std::function<void()>& poll = nullptr) const;
  bool done() const;
  /// Waits until the save is durable and returns its report, or throws its error. An error that
  /// nobody asks for is thrown by the next save, or else printed at exit.
  Report result(const std::function<void()>& poll = nullptr) const;

 private:
  friend struct PendingSave;
  explicit Save(std::shared_ptr<PendingSave> pending) : pending_(std::move(pending)) {}

  std::shared_ptr<PendingSave> pending_;
};

/// Writes tensors, which may be strided and on any devices, after any background saves.
Report save(const std::map<std::string, Tensor>& tensors, const std::filesystem::path& path,
            const SaveOptions& options = {});

/// Like `save`, but copies the tensors into a snapshot and writes that in the background. Once it
/// returns, the host and the options' stream may change the tensors. It blocks until an earlier
/// save to this path has ended, and while 16 saves are under way. If the snapshot budgets are
/// short, it waits for earlier saves to any path, and then writes the tensors that still do not
/// fit.
Save save_async(const std::map<std::string, Tensor>& tensors, const std::filesystem::path& path,
                const SaveOptions& options = {});

}  // namespace headrace
