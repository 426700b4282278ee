#pragma once

#include <string>
#include <string_view>

#include "storage/location.hpp"

namespace headrace::storage::hub {

/// The components of hf://[datasets/]org/repo[@revision][/path].
struct HubAddress {
  /// Throws if the URL is not of that form.
  explicit HubAddress(const Location& url);

  /// The path on the hub's server that gives a file of this revision.
  std::string resolve_path(std::string_view file) const;
  /// The path on the hub's server of an API call for this revision, such as "tree".
  std::string api_path(std::string_view call) const;

  /// The same file or folder in another revision.
  Location at(std::string_view commit) const;
  /// `path` without trailing slashes.
  std::string folder() const { return path.substr(0, path.find_last_not_of('/') + 1); }
  /// Whether reading adds files to the hub's cache. A dataset is streamed, since it may be larger
  /// than any drive and that cache has no bound.
  bool fills_hub_cache() const { return kind != "datasets/"; }

  Location location;
  std::string name;  ///< The redacted location.
  std::string kind;  ///< "datasets/" or "spaces/". Empty for a model.
  std::string repository;
  std::string revision = "main";
  std::string path;
};

/// Whether a revision is a commit's full hash.
bool is_commit(std::string_view revision);

}  // namespace headrace::storage::hub
