// The hub's cache: the folder that huggingface_hub downloads into. Headrace only reads it.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "storage/http/retrying_client.hpp"
#include "storage/hub/address.hpp"
#include "storage/store.hpp"

namespace headrace::storage::hub {

/// The commit that a branch or tag named at its last download, if there was one.
std::optional<std::string> cached_commit(const HubAddress& address);

/// The address's file, if it was downloaded. The revision must be a commit.
std::optional<std::filesystem::path> cached_file(const HubAddress& address);

/// The paths of all files of a commit, downloaded or not, if huggingface_hub saved its listing.
/// The downloaded files alone may be any subset.
std::optional<std::vector<std::string>> cached_listing(const HubAddress& address);

/// A store for the object of `client` that reads `file`, its downloaded copy. It has the name
/// and version of the object, so nodes with and without the file agree on what they read.
std::unique_ptr<Store> open_hub_file(http::RetryingClient client, std::unique_ptr<Store> file);

}  // namespace headrace::storage::hub
