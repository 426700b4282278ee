// Filling the hub's cache with the bytes that a job downloads.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "storage/backend.hpp"
#include "storage/http/http_store.hpp"
#include "storage/hub/address.hpp"

namespace headrace::storage::hub {

/// The blob that another commit has left with the object's content, if there is one. It becomes the
/// address's file too, unless the cache is read-only.
std::optional<std::filesystem::path> reuse_blob(const HubAddress& address,
                                                const http::HttpStore& object);

/// Wraps the object in a CachedStore whose entry is an incomplete file among the repository's
/// blobs. Once the entry is whole and has the hash that the hub gave, it becomes the address's
/// file.
std::unique_ptr<Store> with_hub_cache(std::unique_ptr<http::HttpStore> object,
                                      const HubAddress& address, const BackendContext& context);

}  // namespace headrace::storage::hub
