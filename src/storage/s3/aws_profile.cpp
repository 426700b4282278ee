#include "storage/s3/aws_profile.hpp"

#include <atomic>
#include <cerrno>

#include "node/system.hpp"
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

// The name in the title of a section such as "[profile name]", if the section is of that kind.
std::optional<std::string_view> name_in(std::string_view title, std::string_view kind) {
  if (!title.starts_with(kind) || title.find_first_of(" \t") != kind.size()) return std::nullopt;
  const std::string_view name = trim(title.substr(kind.size()));
  return name.size() > 2 && name.front() == '"' ? name.substr(1, name.size() - 2) : name;
}

std::atomic<http::CredentialProvider> aws_provider = nullptr;

Credentials checked_credentials(Credentials credentials, std::string_view origin) {
  for (std::string* field :
       {&credentials.access_key_id, &credentials.secret_access_key, &credentials.session_token}) {
    *field = std::string(trim(*field));
    if (printable(*field) == *field) continue;
    fail(ErrorKind::argument, "the credentials from {} hold a control character", origin);
  }
  if (credentials.access_key_id.empty() != credentials.secret_access_key.empty()) {
    fail(ErrorKind::argument, "the credentials from {} need both an access key's id and its secret",
         origin);
  }
  return credentials;
}

Credentials credentials_of_profile(const AwsProfile& profile) {
  const std::string origin = "the AWS profile " + quote(profile.name);
  profile.check_exists();
  for (const char* key : {"role_arn", "sso_session", "sso_start_url", "credential_process"}) {
    if (profile[key].empty() ||
        (!profile["aws_access_key_id"].empty() && profile["role_arn"].empty()))
      continue;
    fail(ErrorKind::argument,
         "{} uses {}, which only Python with botocore follows; or set the variables that 'aws "
         "configure export-credentials --format env' prints",
         origin, key);
  }
  return checked_credentials({profile["aws_access_key_id"], profile["aws_secret_access_key"],
                              profile["aws_session_token"]},
                             origin);
}

Credentials credentials_of_provider() {
  const http::CredentialProvider provider = aws_provider;
  try {
    if (const auto found = provider != nullptr ? provider() : std::nullopt)
      return checked_credentials(*found, "botocore");
  } catch (const Error& error) {
    // The front end is exiting, and a last save may still use the profile's keys.
    if (error.cause() != ErrorCause::cancelled || AwsProfile::read()["aws_access_key_id"].empty())
      throw;
  }
  return credentials_of_profile(AwsProfile::read());
}

}  // namespace

void set_aws_credential_provider(http::CredentialProvider provider) { aws_provider = provider; }

std::shared_ptr<http::CredentialSource> find_aws_credentials(const node::Settings& settings,
                                                             const AwsProfile& profile) {
  if (settings.credentials) {
    return std::make_shared<http::CredentialSource>([callback = settings.credentials] {
      return checked_credentials(callback(), "the callback");
    });
  }
  const Credentials given =
      checked_credentials({node::environment_variable({"AWS_ACCESS_KEY_ID"}),
                           node::environment_variable({"AWS_SECRET_ACCESS_KEY"}),
                           node::environment_variable({"AWS_SESSION_TOKEN"})},
                          "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
  if (!given.access_key_id.empty()) return std::make_shared<http::CredentialSource>(given);
  profile.check_exists();
  return std::make_shared<http::CredentialSource>(credentials_of_provider);
}

AwsProfile AwsProfile::read() {
  const std::string named = node::environment_variable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"});
  AwsProfile profile{.name = named.empty() ? "default" : named, .is_missing = !named.empty()};
  const auto config = http::parse_ini(read_aws_file("AWS_CONFIG_FILE", "config"));
  const auto credentials =
      http::parse_ini(read_aws_file("AWS_SHARED_CREDENTIALS_FILE", "credentials"));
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
  const auto ignores =
      parse_flag(node::environment_variable({"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"}));
  if (ignores.value_or(parse_flag((*this)["ignore_configured_endpoint_urls"]).value_or(false)))
    return "";
  if (std::string given = node::environment_variable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
      !given.empty())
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

}  // namespace headrace::storage::s3
