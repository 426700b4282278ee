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
  /// Makes the path a folder, of an index and of shards with at most this many bytes of tensors. A
  /// larger tensor gets a shard to itself.
  std::optional<std::uint64_t> max_shard_size;
  /// Sends every byte by this route, or fails. Parts of blocks are exempt.
  std::optional<Route> require;
  /// What is saved is what the work now queued on this stream leaves. Where all the tensors are
  /// on the host, null means no stream.
  Stream stream = nullptr;
  /// Unset means Engine::shared().
  std::optional<Engine> engine;
  /// Called about 20 times a second while the call blocks. Throw from it to cancel the save.
  std::function<void(std::uint64_t bytes_done, std::uint64_t bytes_total)> progress;
  /// Packs what is written. Unset writes plain safetensors.
  std::optional<Codec> codec;
};

struct PendingSave;

/// A save under way. It goes on if this is dropped, and ends before the process exits normally.
/// Copies share it, and any thread may use them.
///
/// A `poll` is called about 20 times a second. Throwing from it ends the wait, but not the save.
class Save {
 public:
  /// Waits until the tensors are no longer read, so that any stream may change or free them.
  void wait_staged(const std::function<void()>& poll = nullptr) const;
  bool done() const;
  /// Waits until it is durable, and gives the report; or throws. A failure that nobody asks for is
  /// thrown by the next save, or printed at exit.
  Report result(const std::function<void()>& poll = nullptr) const;

 private:
  friend struct PendingSave;
  explicit Save(std::shared_ptr<PendingSave> pending) : pending_(std::move(pending)) {}

  std::shared_ptr<PendingSave> pending_;
};

/// Writes tensors, which may be strided and on any devices, after the saves that are under way.
Report save(const std::map<std::string, Tensor>& tensors, const std::filesystem::path& path,
            const SaveOptions& options = {});

/// The same from a snapshot, so that it can return early. The host and the options' stream may then
/// change the tensors. It blocks while it writes any that the engine's snapshot budgets cannot
/// hold, and until an earlier save to this path has ended.
Save save_async(const std::map<std::string, Tensor>& tensors, const std::filesystem::path& path,
                const SaveOptions& options = {});

}  // namespace headrace
