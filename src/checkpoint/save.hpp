// Saves that only the Python package needs. The public `save` and `save_async` are declared in
// headrace/save.hpp.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "headrace/save.hpp"
#include "storage/location.hpp"

namespace headrace::checkpoint {

/// Writes a *bare* file, which has the bytes that the safetensors package would write, and so no
/// checksums. Only its owner may read it, as with that package. Like `save`, it is atomic and
/// durable. Unlike `save`, it removes no other file.
Report save_bare(const std::map<std::string, Tensor>& tensors, const std::filesystem::path& path,
                 const SaveOptions& options);

/// Writes small files into a folder that exists, each atomically and durably.
void save_texts(const std::map<std::string, std::string>& texts, const storage::Location& folder,
                const SaveOptions& options);

/// A snapshot from which the caller later picks tensors to write, and names them. PyTorch's
/// distributed checkpoints need this, since they plan a save after they have copied the state.
class HeldSnapshot {
 public:
  /// The map's keys identify the tensors. Of the options, only `stream` and `engine` apply.
  HeldSnapshot(const std::map<std::string, Tensor>& tensors, const SaveOptions& options);
  HeldSnapshot(const HeldSnapshot&) = delete;
  HeldSnapshot& operator=(const HeldSnapshot&) = delete;
  ~HeldSnapshot();

  /// False if some tensors did not fit, and so must not change until they are written.
  bool is_whole() const;
  /// Writes one file, as `save` does. `keys` maps each name in the file to a key of the snapshot.
  Report save(const std::map<std::string, std::string>& keys, const storage::Location& file,
              const SaveOptions& options);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Writes one safetensors file to the host memory that `allocate` returns for the file's size. It
/// does not wait for background saves. The options `max_shard_size` and `codec` do not apply.
Report save_to_memory(const std::map<std::string, Tensor>& tensors,
                      const std::function<std::span<std::byte>(std::uint64_t size)>& allocate,
                      const SaveOptions& options);

}  // namespace headrace::checkpoint
