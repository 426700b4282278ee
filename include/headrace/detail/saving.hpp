// What the front ends need for saves and runs. None of it is public, and it may change.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "headrace/checkpoints.hpp"

namespace headrace::detail {

/// Waits for its end, and says whether it failed with nobody told yet.
bool ends_unseen(const Save& save);
/// Waits for this process's saves, prints each unseen failure once on standard error, and returns
/// whether there is any.
bool finish_saves();
/// Records a write that failed outside the save queue. Until it is marked as seen, it is printed at
/// exit and makes the exit status non-zero. It does not stop the next save.
Save failed_save(const std::string& message);
void mark_seen(const Save& save);

/// The manifest that a location names: the file itself, or the one in that folder. Unset if the
/// location is any other source.
std::optional<std::filesystem::path> find_manifest(const std::filesystem::path& location,
                                                   const std::optional<Engine>& engine);

/// A step that has been verified. Its files stay open, so a saver cannot change it any more.
class OpenStep {
 public:
  /// The manifest's path for each step of the run, even if the step has lost that file.
  static std::vector<std::filesystem::path> manifests(const Checkpoints& run);
  /// The step that Checkpoints::restore takes.
  static std::optional<OpenStep> find(const Checkpoints& run, std::optional<std::uint64_t> step,
                                      LoadOptions options);

  /// Its report is of the check alone.
  Restored checked() const;
  const std::vector<TensorInfo>& tensors() const;
  /// Throws if a named tensor holds a value that overflows the dtype given for it. It reads only
  /// the tensors that could.
  void check_ranges(const std::vector<std::pair<std::string, DType>>& dtypes,
                    const LoadOptions& options) const;
  Report fill(const std::map<std::string, Tensor>& targets, const LoadOptions& options) const;

 private:
  struct State;
  explicit OpenStep(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  std::shared_ptr<const State> state_;
};

/// A snapshot that is taken before it is known which of its tensors will be written, or as what.
class Staged {
 public:
  Staged(const std::map<std::string, Tensor>& tensors, const SaveOptions& options);
  Staged(Staged&&) noexcept;
  Staged& operator=(Staged&&) noexcept;
  ~Staged();

  /// False if some tensors did not fit, and must not change until they are written.
  bool is_whole() const;
  /// Writes one file, as `save` does. `keys` gives for each name the tensor's key in the snapshot.
  Report save(const std::map<std::string, std::string>& keys, const std::filesystem::path& path,
              const SaveOptions& options);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Throws if the folder holds a checkpoint or a model.
void refuse_occupied(const std::filesystem::path& given, const std::optional<Engine>& engine);
/// A new path, at which a rank saves a file for the checkpoint in that folder.
std::filesystem::path new_rank_file(const std::filesystem::path& folder);

/// For the name of each such file: where in the whole tensor each of its tensors begins.
using RankFiles = std::vector<std::pair<std::string, std::map<std::string, Shape>>>;

/// Makes those files the folder's checkpoint, if they cover the tensors and it has none.
void commit_ranks(const std::filesystem::path& given, const RankFiles& files,
                  const std::vector<TensorInfo>& tensors, const SaveOptions& options);

}  // namespace headrace::detail
