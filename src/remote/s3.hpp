#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "credentials.hpp"
#include "link.hpp"
#include "object_space.hpp"

namespace headrace {

/// Addresses and signs requests for s3:// URLs. It reads AWS's variables and files at each call.
/// Thread-safe.
class S3 {
 public:
  explicit S3(std::shared_ptr<Network> network) : network_(std::move(network)) {}

  Link link_to(const std::string& url) { return link(url, true); }
  std::vector<ListedObject> list(const std::string& folder, ObjectSpace::Reach reach);

  /// What the links of one engine have learnt.
  struct Memory {
    std::mutex mutex;
    std::map<std::string, std::string> regions;  ///< By endpoint and bucket.
    std::string environment;                     ///< In which the credentials were found.
    std::shared_ptr<CredentialSource> credentials;
  };

 private:
  /// To the object, or else to its bucket.
  Link link(const std::string& url, bool with_key);
  std::shared_ptr<CredentialSource> credentials(const AwsProfile& profile);

  const std::shared_ptr<Network> network_;
  const std::shared_ptr<PerProcess<Memory>> memory_ = std::make_shared<PerProcess<Memory>>();
};

}  // namespace headrace
