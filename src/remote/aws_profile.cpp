#include "aws_profile.hpp"

#include <cerrno>

#include "fail.hpp"
#include "home.hpp"
#include "ini.hpp"
#include "system.hpp"
#include "text.hpp"

namespace headrace {
namespace {

std::string text_of(const char* variable_name, std::string_view usual_name) {
  std::string path = variable({variable_name});
  const bool is_named = !path.empty();
  path = expand_home(std::filesystem::path(is_named ? path : fmt::format("~/.aws/{}", usual_name)));
  auto text = read_small_file(path);
  // A container often runs with a home that it may not enter.
  const bool is_absent = errno == ENOENT || errno == ENOTDIR || (errno == EACCES && !is_named);
  if (!text && !is_absent) throw system_failure(path, "read", errno);
  if (text) refuse_utf16(*text, path, ErrorKind::argument);
  return std::move(text).value_or("");
}

// The name in the title of a section such as "[profile name]", if the section is of that kind.
std::optional<std::string_view> name_in(std::string_view title, std::string_view kind) {
  if (!title.starts_with(kind) || title.find_first_of(" \t") != kind.size()) return std::nullopt;
  const std::string_view name = trim(title.substr(kind.size()));
  return name.size() > 2 && name.front() == '"' ? name.substr(1, name.size() - 2) : name;
}

}  // namespace

AwsProfile AwsProfile::read() {
  const std::string named = variable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"});
  AwsProfile profile{.name = named.empty() ? "default" : named, .is_missing = !named.empty()};
  const auto config = parse_ini(text_of("AWS_CONFIG_FILE", "config"));
  const auto credentials = parse_ini(text_of("AWS_SHARED_CREDENTIALS_FILE", "credentials"));
  for (const auto* file : {&config, &credentials}) {
    for (const auto& [title, values] : *file) {
      if (name_in(title, "profile").value_or(title) != profile.name) continue;
      profile.is_missing = false;
      for (const auto& [key, value] : values) profile.values[key] = value;
    }
  }
  for (const auto& [title, values] : config) {
    if (name_in(title, "services") == profile["services"]) profile.services = values;
  }
  return profile;
}

void AwsProfile::check_exists() const {
  if (!is_missing) return;
  fail(ErrorKind::argument, "the AWS profile {} does not exist; check AWS_PROFILE", quote(name));
}

std::string AwsProfile::s3_endpoint() const {
  const auto ignores = parse_flag(variable({"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"}));
  if (ignores.value_or(parse_flag((*this)["ignore_configured_endpoint_urls"]).value_or(false)))
    return "";
  if (std::string given = variable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}); !given.empty())
    return given;
  check_exists();
  if (!services && values.contains("services")) {
    fail(ErrorKind::argument,
         "the AWS profile {} names the services section {}, which the config file lacks",
         quote(name), quote(values.at("services")));
  }
  const std::string key = "s3.endpoint_url";
  if (services && services->contains(key)) return services->at(key);
  return (*this)[values.contains(key) ? key : "endpoint_url"];
}

}  // namespace headrace
