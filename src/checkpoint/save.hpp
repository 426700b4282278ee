// A save whose snapshot is taken before it is known what will be written. The public `save` and
// `save_async` are declared in headrace/save.hpp.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "headrace/save.hpp"
#include "storage/location.hpp"

namespace headrace::checkpoint {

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

}  // namespace headrace::checkpoint
