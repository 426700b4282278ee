#pragma once

#include <memory>
#include <mutex>

#include "hub_address.hpp"
#include "link.hpp"
#include "object_space.hpp"

namespace headrace {

/// Hugging Face's hub, for hf://[datasets/]org/repo[@revision][/path]. It reads the hub's variables
/// at each call. Thread-safe.
class Hub {
 public:
  explicit Hub(std::shared_ptr<Network> network) : network_(std::move(network)) {}

  /// As ObjectSpace's.
  std::string pin(const std::string& url);
  /// These two take a pinned URL.
  Link link_to(const std::string& url) const;
  std::optional<std::vector<ListedObject>> list(const std::string& folder,
                                                ObjectSpace::Reach reach);

 private:
  /// Paths from the root of a repository.
  using Paths = std::vector<std::string>;
  /// A job lists one folder several times, and the hub limits the calls of its API.
  struct LatestListing {
    std::mutex mutex;
    std::string key;
    std::optional<Paths> paths;
  };

  Link link_to(const HubAddress& address, std::string_view endpoint_path) const;
  Reply describe_revision(const HubAddress& address) const;
  std::string find_commit(const HubAddress& address) const;
  std::string commit_by_file(const HubAddress& address) const;
  /// These give at least the paths within `reach` of the address. Unset if there is no listing.
  std::optional<Paths> paths_of(const HubAddress& address, ObjectSpace::Reach reach);
  std::optional<Paths> list_tree(const HubAddress& address, ObjectSpace::Reach reach) const;
  std::optional<Paths> list_siblings(const HubAddress& address) const;

  const std::shared_ptr<Network> network_;
  PerProcess<LatestListing> latest_;
};

}  // namespace headrace
