#include "ini.hpp"

#include <algorithm>

#include "text.hpp"

namespace headrace {

std::vector<IniSection> parse_ini(std::string text) {
  std::ranges::replace(text, '\r', '\n');
  std::vector<IniSection> sections;
  std::string parent;
  std::size_t parent_indent = 0;
  for (const std::string_view whole : split(text, '\n')) {
    const std::string_view line = trim(whole);
    if (line.starts_with('[')) {
      sections.push_back({std::string(trim(line.substr(1, line.find(']') - 1)))});
      parent.clear();
    }
    const std::size_t equals = line.find_first_of("=:");
    if (sections.empty() || equals == std::string_view::npos || line.find_first_of("[#;") == 0)
      continue;
    const std::string key = lower_case(trim(line.substr(0, equals)));
    std::string_view value = line.substr(equals + 1);
    value = trim(value.substr(0, std::min(value.find(" #"), value.find(" ;"))));
    const std::size_t indent = whole.find_first_not_of(" \t");
    if (indent <= parent_indent) parent.clear();
    sections.back().values[parent + key] = value;
    if (parent.empty() && value.empty()) {
      parent = key + '.';
      parent_indent = indent;
    }
  }
  return sections;
}

}  // namespace headrace
