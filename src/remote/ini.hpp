// Files of settings in the INI format, as AWS and the hub write them.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace headrace {

struct IniSection {
  std::string name;  ///< The text between the brackets.
  /// Keys are in lower case. A key that is indented under another is joined to it with a dot, as
  /// in "s3.endpoint_url".
  std::map<std::string, std::string> values;
};

/// The sections in the order of the text. Lines that cannot be parsed are skipped.
std::vector<IniSection> parse_ini(std::string text);

}  // namespace headrace
