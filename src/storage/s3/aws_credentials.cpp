#include "storage/s3/aws_credentials.hpp"

#include <atomic>
#include <set>

#include "node/system.hpp"
#include "storage/s3/aws_chain.hpp"
#include "storage/s3/credential_process.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace headrace::storage::s3 {
namespace {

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

Credentials keys_in_variables() {
  return checked_credentials({node::environment_variable({"AWS_ACCESS_KEY_ID"}),
                              node::environment_variable({"AWS_SECRET_ACCESS_KEY"}),
                              node::environment_variable({"AWS_SESSION_TOKEN"})},
                             "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
}

bool is_metadata_service_disabled() {
  return parse_flag(node::environment_variable({"AWS_EC2_METADATA_DISABLED"})).value_or(false);
}

bool has_container_service() {
  return !node::environment_variable(
              {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"})
              .empty();
}

// Names the source in its failure.
Credentials ask_source(const std::string& origin, std::string_view advice, auto fetch) {
  try {
    return checked_credentials(fetch(), origin);
  } catch (const Error& error) {
    if (error.cause() != ErrorCause::denied) throw;
    if (const auto* known = dynamic_cast<const SourceFailure*>(&error);
        known != nullptr && !known->advice.empty())
      advice = known->advice;
    throw with_message(
        error, fmt::format("{} gave no credentials ({}); {}", origin, error.what(), advice));
  }
}

// The failure is no `not_found`, which a caller would take for an absent object.
std::string read_token(const std::string& origin, const std::string& file) {
  if (auto token = read_small_file(file)) return *token;
  throw Error(ErrorKind::storage, system_failure(origin, "read", errno).what(), ErrorCause::denied);
}

std::string setting_name(std::string_view key, const AwsProfile& profile) {
  return fmt::format("the {} of the AWS profile {}", key, quote(profile.name()));
}

// Finds the one source that the selected profile and the variables configure, and asks it.
class SourceChoice {
 public:
  Credentials credentials() {
    selected_.check_exists();
    if (assumes_role(selected_)) return from_role(selected_);
    const std::string token_file =
        selected_.setting({"AWS_WEB_IDENTITY_TOKEN_FILE"}, "web_identity_token_file");
    if (!token_file.empty()) {
      return from_web_identity(token_file, selected_.setting({"AWS_ROLE_ARN"}, "role_arn"),
                               selected_.setting({"AWS_ROLE_SESSION_NAME"}, "role_session_name"));
    }
    if (auto own = from_keys_or_login(selected_)) return *own;
    if (has_container_service()) return from_container();
    if (!has_metadata_service()) return {};
    try {
      return from_instance();
    } catch (const Error& error) {
      if (error.cause() != ErrorCause::denied) throw;
      // An instance need not have a role, and a container often cannot reach the service.
      return {};
    }
  }

 private:
  static bool assumes_role(const AwsProfile& profile) {
    return !profile["role_arn"].empty() && profile["web_identity_token_file"].empty();
  }

  static std::string or_own_name(const std::string& session) {
    return session.empty() ? "headrace" : session;
  }

  Credentials from_role(const AwsProfile& profile) {
    const std::string origin = setting_name("role_arn", profile);
    if (!visited_.insert(profile.name()).second)
      fail(ErrorKind::argument, "{} has a chain of source_profile that leads back to it", origin);
    if (!profile["mfa_serial"].empty())
      fail(ErrorKind::argument, "{} needs Python with botocore",
           setting_name("mfa_serial", profile));
    if (profile["source_profile"].empty() == profile["credential_source"].empty())
      fail(ErrorKind::argument, "{} needs either a source_profile or a credential_source", origin);
    AwsRole role{profile["role_arn"], or_own_name(profile["role_session_name"]),
                 profile["external_id"]};
    if (const std::string given = profile["duration_seconds"]; !given.empty()) {
      role.seconds = parse_number<std::uint16_t>(given).value_or(0);
      if (role.seconds < 900 || role.seconds > 43200)
        fail(ErrorKind::argument, "{} must be from 900 to 43200",
             setting_name("duration_seconds", profile));
    }
    const Credentials source = profile["source_profile"].empty() ? from_credential_source(profile)
                                                                 : from_source(profile.source());
    return ask_source(origin, "check that its source may assume " + quote(role.arn),
                      [&] { return assume_role(selected_, role, source); });
  }

  // Variables do not apply to a source profile, and its keys come before its role.
  Credentials from_source(const AwsProfile& source) {
    if (source["aws_access_key_id"].empty()) {
      if (assumes_role(source)) return from_role(source);
      if (const std::string file = source["web_identity_token_file"]; !file.empty())
        return from_web_identity(file, source["role_arn"], source["role_session_name"]);
    }
    if (auto own = from_keys_or_login(source)) return *own;
    fail(ErrorKind::argument, "the source_profile {} has no credentials", quote(source.name()));
  }

  Credentials from_credential_source(const AwsProfile& profile) const {
    const std::string source = lower_case(profile["credential_source"]);
    if (source == "ecscontainer" && has_container_service()) return from_container();
    if (source == "ec2instancemetadata" && !is_metadata_service_disabled()) return from_instance();
    // Environment has no case, because keys in variables are used before any profile.
    fail(ErrorKind::argument,
         "{} is {}, which gives no credentials here; EcsContainer needs the AWS_CONTAINER_* "
         "variables, and Ec2InstanceMetadata needs AWS_EC2_METADATA_DISABLED unset",
         setting_name("credential_source", profile), quote(profile["credential_source"]));
  }

  Credentials from_web_identity(const std::string& file, const std::string& arn,
                                const std::string& session) const {
    const std::string origin = "the web identity token in " + quote(file);
    if (arn.empty()) fail(ErrorKind::argument, "{} needs AWS_ROLE_ARN or a role_arn", origin);
    read_token(origin, file);
    return ask_source(
        origin, fmt::format("check that the token is current, and that {} trusts it", quote(arn)),
        [&] { return exchange_web_identity(selected_, {arn, or_own_name(session)}, file); });
  }

  std::optional<Credentials> from_keys_or_login(const AwsProfile& profile) const {
    Credentials keys =
        checked_credentials({profile["aws_access_key_id"], profile["aws_secret_access_key"],
                             profile["aws_session_token"]},
                            setting_name("keys", profile));
    if (!keys.access_key_id.empty()) return keys;
    if (!profile["sso_account_id"].empty())
      return from_service(IdentityKind::sso, setting_name("SSO login", profile),
                          "run 'aws sso login'", profile.name());
    if (!profile["login_session"].empty())
      return from_service(IdentityKind::login, setting_name("login_session", profile),
                          "run 'aws login'", profile.name());
    if (profile["credential_process"].empty()) return std::nullopt;
    return ask_source(setting_name("credential_process", profile), "check that command",
                      [&] { return run_credential_process(profile["credential_process"]); });
  }

  Credentials from_container() const {
    if (const auto file = node::environment_variable({"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"});
        !file.empty()) {
      const std::string origin = "the container's token in " + quote(file);
      if (read_token(origin, file).find_first_of("\r\n") != std::string::npos)
        fail(ErrorKind::argument, "{} has a line break, which a header cannot hold; remove it",
             origin);
    }
    return from_service(IdentityKind::container, "the container's credential service",
                        "check the AWS_CONTAINER_* variables, and the role of the task or the pod");
  }

  Credentials from_instance() const {
    return from_service(IdentityKind::instance, "the instance's metadata service",
                        "give the instance a role");
  }

  Credentials from_service(IdentityKind kind, const std::string& origin, std::string_view advice,
                           const std::string& source = "") const {
    return ask_source(origin, advice, [&] { return fetch_identity(selected_, kind, source); });
  }

  const AwsProfile selected_ = AwsProfile::read();
  std::set<std::string> visited_;  // the profiles whose roles are being assumed
};

Credentials ambient_credentials() {
  const http::CredentialProvider provider = aws_provider;
  try {
    if (const auto found = provider != nullptr ? provider() : std::nullopt)
      return checked_credentials(*found, "botocore");
  } catch (const Error& error) {
    // The front end is exiting, and a last save still needs credentials.
    if (error.cause() != ErrorCause::cancelled) throw;
  }
  return SourceChoice().credentials();
}

}  // namespace

// Outside EC2, a request to the metadata service would delay each anonymous job by seconds.
bool has_metadata_service() {
  if (is_metadata_service_disabled()) return false;
  return !node::environment_variable({"AWS_EC2_METADATA_SERVICE_ENDPOINT"}).empty() ||
         read_small_file("/sys/class/dmi/id/sys_vendor").value_or("").starts_with("Amazon EC2") ||
         read_small_file("/sys/hypervisor/uuid").value_or("").starts_with("ec2");
}

void set_aws_credential_provider(http::CredentialProvider provider) { aws_provider = provider; }

std::shared_ptr<http::CredentialSource> find_aws_credentials(const node::Settings& settings,
                                                             const AwsProfile& profile) {
  if (settings.credentials) {
    return std::make_shared<http::CredentialSource>([callback = settings.credentials] {
      return checked_credentials(callback(), "the callback");
    });
  }
  const Credentials given = keys_in_variables();
  if (!given.access_key_id.empty()) return std::make_shared<http::CredentialSource>(given);
  profile.check_exists();
  const auto fetch = [had_role = false]() mutable {
    Credentials found = ambient_credentials();
    // A renewal that fails must leave the role's credentials in use, and not anonymous ones.
    if (had_role && found.access_key_id.empty())
      throw Error(ErrorKind::storage, "the role's credentials cannot be renewed",
                  ErrorCause::denied);
    had_role = found.expiration.has_value();
    return found;
  };
  return std::make_shared<http::CredentialSource>(fetch, http::Renewal::at_half_life);
}

}  // namespace headrace::storage::s3
