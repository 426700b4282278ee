// The hub's cache: the folder that huggingface_hub downloads into.
//
// Each repository has a folder there. In it, "blobs/HASH" is a file's content,
// "snapshots/COMMIT/PATH" is a link to a blob, and "refs/BRANCH" holds a commit.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "storage/backend.hpp"
#include "storage/http/retrying_client.hpp"
#include "storage/hub/address.hpp"

namespace headrace::storage::hub {

/// The repository's folder, such as "models--org--repo". It need not exist.
std::filesystem::path repository_folder(const HubAddress& address);

/// The commit that a branch or tag named at its last download, if there was one.
std::optional<std::string> cached_commit(const HubAddress& address);

/// The address's file, if it was downloaded. The revision must be a commit.
std::optional<std::filesystem::path> cached_file(const HubAddress& address);

/// The repository's blob with this hash, if it was downloaded for any commit.
std::optional<std::filesystem::path> cached_blob(const HubAddress& address, std::string_view hash);

/// At least the paths within `depth` of the address, downloaded or not, if a listing was saved. The
/// downloaded files alone may be any subset.
std::optional<std::vector<std::string>> cached_listing(const HubAddress& address, ListDepth depth);

/// These two save what an offline load needs, as soon as the commit has a file in the cache. An
/// earlier ref would hide the commit that was downloaded before. A failure is ignored.
void save_ref(const HubAddress& branch, const std::string& commit);
void save_listing(const HubAddress& address, ListDepth depth,
                  const std::vector<std::string>& paths);

/// Makes the address's file a link to a blob of its repository.
void link_to_blob(const HubAddress& address, const std::filesystem::path& blob);

/// A store for the object of `client` that reads `file`, its downloaded copy. It has the name
/// and version of the object, so nodes with and without the file agree on what they read.
std::unique_ptr<Store> open_hub_file(http::RetryingClient client, std::unique_ptr<Store> file);

}  // namespace headrace::storage::hub
