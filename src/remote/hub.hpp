#pragma once

#include <memory>
#include <mutex>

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
  struct Address;
  struct Commit {
    std::string repository;  ///< With its endpoint.
    std::string id;
    std::vector<std::string> files;
  };
  /// A listing usually follows a pin, and one request serves both.
  struct Latest {
    std::mutex mutex;
    Commit commit;
  };

  Link link_to(const Address& address, std::string_view endpoint_path) const;
  Commit describe(const Address& address);
  std::string commit_by_file(const Address& address) const;

  const std::shared_ptr<Network> network_;
  PerProcess<Latest> latest_;
};

}  // namespace headrace
