// AWS's configuration: its profile files, and the order in which credentials are looked for.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "node/settings.hpp"
#include "storage/http/credentials.hpp"

namespace headrace::storage::s3 {

struct AwsProfile {
  /// Reads the profile that AWS_PROFILE names, or else the default, which need not exist.
  static AwsProfile read();

  /// A value, or empty if it is not set. A nested key has a dot, as in "s3.addressing_style".
  std::string operator[](const std::string& key) const {
    const auto found = values.find(key);
    return found == values.end() ? "" : found->second;
  }

  /// Throws if AWS_PROFILE names a profile that neither file has.
  void check_exists() const;
  /// The endpoint for S3, or empty for AWS's own. Throws if the profile or its `services` section
  /// is missing, since requests that were meant for another server would then go to AWS.
  std::string s3_endpoint() const;

  std::string name;
  bool is_missing = false;  ///< AWS_PROFILE names it, and neither file has it.
  std::map<std::string, std::string> values;
  /// The `services` section that the profile names. Unset if it names none, or a missing one.
  std::optional<std::map<std::string, std::string>> services;
};

/// The credentials of the engine's callback, else of AWS's variables, else of the front end's
/// provider, else of the profile. With none of those they are empty, and requests go unsigned.
std::shared_ptr<http::CredentialSource> find_aws_credentials(const node::Settings& settings,
                                                             const AwsProfile& profile);
/// Sets that provider, for the whole process.
void set_aws_credential_provider(http::CredentialProvider provider);

}  // namespace headrace::storage::s3
