#include "storage/s3/aws_profile.hpp"

#include <cerrno>

#include "node/system.hpp"
#include "storage/http/credentials.hpp"
#include "storage/location.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace headrace::storage::s3 {
namespace {

std::string read_aws_file(const char* variable_name, std::string_view usual_name) {
  std::string path = node::environment_variable({variable_name});
  const bool is_named = !path.empty();
  path = expand_home(std::filesystem::path(is_named ? path : fmt::format("~/.aws/{}", usual_name)));
  auto text = read_small_file(path);
  // A container often runs with a home that it may not enter.
  const bool is_absent = errno == ENOENT || errno == ENOTDIR || (errno == EACCES && !is_named);
  if (!text && !is_absent) throw system_failure(path, "read", errno);
  if (text) refuse_utf16(*text, path, ErrorKind::argument);
  return std::move(text).value_or("");
}

// A section's title as "kind name". A title that names no kind is a profile's.
std::string full_title(std::string_view title) {
  const std::string_view kind = title.substr(0, title.find_first_of(" \t"));
  if (kind == title || (kind != "profile" && kind != "services" && kind != "sso-session"))
    return fmt::format("profile {}", title);
  const std::string_view name = trim(title.substr(kind.size()));
  const bool is_quoted = name.size() > 2 && name.front() == '"';
  return fmt::format("{} {}", kind, is_quoted ? name.substr(1, name.size() - 2) : name);
}

}  // namespace

AwsProfile AwsProfile::read() {
  AwsProfile profile;
  profile.name_ = node::environment_variable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"});
  profile.is_named_ = !profile.name_.empty();
  if (!profile.is_named_) profile.name_ = "default";
  for (const std::string& text : {read_aws_file("AWS_CONFIG_FILE", "config"),
                                  read_aws_file("AWS_SHARED_CREDENTIALS_FILE", "credentials")}) {
    for (const auto& [title, values] : http::parse_ini(text)) {
      auto& section = profile.sections_[full_title(title)];
      for (const auto& [key, value] : values) section[key] = value;
    }
  }
  return profile;
}

AwsProfile AwsProfile::source() const {
  AwsProfile other = *this;
  other.name_ = (*this)["source_profile"];
  if (sections_.contains("profile " + other.name_)) return other;
  fail(ErrorKind::argument, "the AWS profile {} names the source_profile {}, which does not exist",
       quote(name_), quote(other.name_));
}

std::string AwsProfile::find(const std::string& title, const std::string& key) const {
  const auto section = sections_.find(title);
  return section != sections_.end() && section->second.contains(key) ? section->second.at(key) : "";
}

std::string AwsProfile::setting(std::initializer_list<const char*> variables,
                                const std::string& key) const {
  const std::string given = node::environment_variable(variables);
  return given.empty() ? (*this)[key] : std::string(trim(given));
}

void AwsProfile::check_exists() const {
  if (!is_named_ || sections_.contains("profile " + name_)) return;
  fail(ErrorKind::argument, "the AWS profile {} does not exist; check AWS_PROFILE", quote(name_));
}

std::string AwsProfile::endpoint(const std::string& service) const {
  const std::string ignores =
      setting({"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"}, "ignore_configured_endpoint_urls");
  if (parse_flag(ignores).value_or(false)) return "";
  const std::string variable = "AWS_ENDPOINT_URL_" + service;
  if (std::string given = node::environment_variable({variable.c_str(), "AWS_ENDPOINT_URL"});
      !given.empty())
    return given;
  check_exists();
  const std::string services = (*this)["services"];
  if (!services.empty() && !sections_.contains("services " + services)) {
    fail(ErrorKind::argument,
         "the AWS profile {} names the services section {}, which the config file lacks",
         quote(name_), quote(services));
  }
  const std::string key = lower_case(service) + ".endpoint_url";
  for (const std::string& found : {find("services " + services, key), (*this)[key]}) {
    if (!found.empty()) return found;
  }
  return (*this)["endpoint_url"];
}

std::string AwsProfile::config_text() const {
  constexpr std::string_view kind = "profile ";
  std::string text;
  for (const auto& [title, values] : sections_) {
    text += title.starts_with(kind)
                ? fmt::format("[{}{}]\n", kind, percent_encoded(title.substr(kind.size())))
                : fmt::format("[{}]\n", title);
    for (const auto& [key, value] : values) {
      const bool is_word =
          key.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") == std::string::npos;
      if (!is_word || key.empty() || value.empty() || key == "services" || key == "endpoint_url")
        continue;
      text += fmt::format("{} = {}\n", key, value);
    }
  }
  return text;
}

}  // namespace headrace::storage::s3
