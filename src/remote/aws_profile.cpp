#include "aws_profile.hpp"

#include <algorithm>
#include <cerrno>

#include "fail.hpp"
#include "system.hpp"
#include "text.hpp"

namespace headrace {
namespace {

std::string text_of(const char* variable_name, std::string_view usual_name) {
  std::string path = variable({variable_name});
  const bool is_named = !path.empty();
  path = expand_home(is_named ? path : fmt::format("~/.aws/{}", usual_name));
  auto text = read_small_file(path);
  // A container often runs with a home that it may not enter.
  const bool is_absent = errno == ENOENT || errno == ENOTDIR || (errno == EACCES && !is_named);
  if (!text && !is_absent) throw system_failure(path, "read", errno);
  if (text) refuse_utf16(*text, path, ErrorKind::argument);
  return std::move(text).value_or("");
}

// The name in "[name]", or in the config file's "[profile name]".
std::string_view section_of(std::string_view line) {
  constexpr std::string_view prefix = "profile";
  std::string_view name = trim(line.substr(1, line.find(']') - 1));
  if (name.starts_with(prefix) && name.find_first_of(" \t") == prefix.size()) {
    name = trim(name.substr(prefix.size()));
  }
  return name.size() > 2 && name.front() == '"' ? name.substr(1, name.size() - 2) : name;
}

// Says whether the text has the profile.
bool add_values(std::string text, AwsProfile& profile) {
  std::ranges::replace(text, '\r', '\n');
  bool is_found = false;
  bool is_inside = false;
  std::string parent;
  std::size_t parent_indent = 0;
  for (const std::string_view whole : split(text, '\n')) {
    const std::string_view line = trim(whole);
    if (line.starts_with('[')) {
      is_inside = section_of(line) == profile.name;
      is_found |= is_inside;
      parent.clear();
    }
    const std::size_t equals = line.find_first_of("=:");
    if (!is_inside || equals == std::string_view::npos || line.find_first_of("[#;") == 0) continue;
    const std::string key = lower_case(trim(line.substr(0, equals)));
    std::string_view value = line.substr(equals + 1);
    value = trim(value.substr(0, std::min(value.find(" #"), value.find(" ;"))));
    const std::size_t indent = whole.find_first_not_of(" \t");
    if (indent <= parent_indent) parent.clear();
    profile.values[parent + key] = value;
    if (parent.empty() && value.empty()) {
      parent = key + '.';
      parent_indent = indent;
    }
  }
  return is_found;
}

}  // namespace

AwsProfile AwsProfile::read() {
  const std::string named = variable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"});
  AwsProfile profile{named.empty() ? "default" : named};
  const bool in_config = add_values(text_of("AWS_CONFIG_FILE", "config"), profile);
  const bool in_credentials =
      add_values(text_of("AWS_SHARED_CREDENTIALS_FILE", "credentials"), profile);
  profile.is_missing = !named.empty() && !in_config && !in_credentials;
  return profile;
}

}  // namespace headrace
