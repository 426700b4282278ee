// AWS's files of credentials and settings.
#pragma once

#include <map>
#include <optional>
#include <string>

namespace headrace {

struct AwsProfile {
  /// The one that AWS_PROFILE names, or else the default, which need not exist.
  static AwsProfile read();

  /// Empty where it is not set. A key under another is such as "s3.addressing_style".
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
  bool is_missing = false;  ///< It was named, and neither file has it.
  std::map<std::string, std::string> values;
  /// Of the `services` section that the profile names. Unset if it names none, or a missing one.
  std::optional<std::map<std::string, std::string>> services;
};

}  // namespace headrace
