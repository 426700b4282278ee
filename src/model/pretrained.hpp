// Finding the config and the weights of a transformers model, for the Python package.
#pragma once

#include <optional>
#include <string>

#include "headrace/engine.hpp"
#include "storage/backend.hpp"

namespace headrace::model {

/// The folder that holds a model's config.json and its weights, resolved to one revision.
class PretrainedFolder {
 public:
  /// The location is the folder, or a file of weights or a shard index in it.
  PretrainedFolder(const storage::Location& location, Engine engine);

  /// The text of a small file, such as a config. Unset if the file is absent.
  std::optional<std::string> read(const std::string& name) const;

  /// The file to load. It is the one that the location named; or else `configured`, which is the
  /// config's `transformers_weights` or a variant; or else the one that `load` would take from the
  /// folder. There only the usual names count, since other files may be variants or other heads.
  /// Throws ErrorKind::not_found if there is no such file.
  storage::Location weights(const std::optional<std::string>& configured) const;

 private:
  storage::Backend& storage() const;
  storage::Location configured_weights(const std::string& name) const;

  Engine engine_;
  storage::Location folder_;
  std::optional<storage::Location> named_file_;
};

}  // namespace headrace::model
