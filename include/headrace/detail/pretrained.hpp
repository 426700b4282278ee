// Finding the files of a transformers model, for the Python package. It may change in any release.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "headrace/load.hpp"

namespace headrace::detail {

/// The folder that holds a model's config.json and its weights, at one revision.
class PretrainedFolder {
 public:
  /// The location is the folder, or a file of weights or an index in it. Only the options `engine`
  /// and `progress` apply.
  PretrainedFolder(const std::filesystem::path& location, const LoadOptions& options);

  /// A small file, such as a config. Unset if it is absent.
  std::optional<std::string> read(const std::string& name) const;

  /// The file to load. It is the one that the location named; or else `configured`, which is the
  /// config's `transformers_weights`; or else the one that `load` would take from the folder.
  /// There only the usual names count, since other files may be variants or other heads.
  std::filesystem::path weights(const std::optional<std::string>& configured) const;

 private:
  Engine engine_;
  std::function<void()> poll_;
  std::filesystem::path folder_;
  std::optional<std::filesystem::path> named_file_;
};

}  // namespace headrace::detail
