// AWS's config and credentials files, and the profile that is selected in them.
#pragma once

#include <map>
#include <string>

namespace headrace::storage::s3 {

/// aws-c-auth's own parser refuses indented keys, and ignores keys in upper case, both of which the
/// AWS CLI reads. So the files are parsed as the hub's are, and the library is given `config_text`.
class AwsProfile {
 public:
  /// Reads the profile that AWS_PROFILE names, or else the default, which need not exist.
  static AwsProfile read();

  /// The profile that this one names as its source_profile. Throws if there is no such profile.
  AwsProfile source() const;

  const std::string& name() const { return name_; }
  /// A value, or empty if it is not set. A nested key has a dot, as in "s3.addressing_style".
  std::string operator[](const std::string& key) const { return find("profile " + name_, key); }
  /// The first of these variables that is set, or else the value of `key`.
  std::string setting(std::initializer_list<const char*> variables, const std::string& key) const;

  /// Throws if AWS_PROFILE names a profile that neither file has.
  void check_exists() const;
  /// The endpoint for a service such as "S3" or "STS", or empty for AWS's own. Throws if the
  /// profile or its `services` section is missing, since requests that were meant for another
  /// server would then go to AWS.
  std::string endpoint(const std::string& service) const;
  /// Both files as one config file, without endpoints. Profiles' names are percent-encoded.
  std::string config_text() const;

 private:
  std::string find(const std::string& title, const std::string& key) const;

  std::string name_;
  bool is_named_ = false;  // by a variable
  // By titles such as "profile default", "services own" and "sso-session work".
  std::map<std::string, std::map<std::string, std::string>> sections_;
};

}  // namespace headrace::storage::s3
