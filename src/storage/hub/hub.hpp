// The Backend for Hugging Face's hub: hf://[datasets/]org/repo[@revision][/path].
#pragma once

#include <memory>
#include <mutex>

#include "storage/backend.hpp"
#include "storage/http/retrying_client.hpp"
#include "storage/hub/address.hpp"

namespace headrace::storage::hub {

extern const Scheme hub_scheme;

/// Read-only. It reads the hub's variables at each call, prefers the files in the hub's cache, and
/// adds to that cache what it downloads.
class HubBackend final : public Backend {
 public:
  explicit HubBackend(BackendContext context) : context_(std::move(context)) {}

  std::unique_ptr<Store> open(const Location& file, Opening opening) override;
  Location resolve(const Location& location) override;
  std::optional<std::vector<ListEntry>> try_list(const Location& folder, ListDepth depth) override;

 private:
  /// Paths from the root of a repository.
  using Paths = std::vector<std::string>;
  /// The last listing is kept, since a job lists one folder several times, and the hub limits the
  /// rate of API calls.
  struct LatestListing {
    std::mutex mutex;
    std::string key;
    std::optional<Paths> paths;
  };

  http::RetryingClient client_for(const HubAddress& address, std::string_view endpoint_path) const;
  http::Reply describe_revision(const HubAddress& address) const;
  std::string find_commit(const HubAddress& address) const;
  std::string commit_by_file(const HubAddress& address) const;
  /// These three return at least the paths within `depth` of the address. Unset without a listing.
  std::optional<Paths> paths_of(const HubAddress& address, ListDepth depth);
  std::optional<Paths> list_tree(const HubAddress& address, ListDepth depth) const;
  std::optional<Paths> list_siblings(const HubAddress& address) const;

  const BackendContext context_;
  PerProcess<LatestListing> latest_;
};

}  // namespace headrace::storage::hub
