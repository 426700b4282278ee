// AWS's files of credentials and settings.
#pragma once

#include <map>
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

  std::string name;
  bool is_missing = false;  ///< It was named, and neither file has it.
  std::map<std::string, std::string> values;
};

}  // namespace headrace
