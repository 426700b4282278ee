#include "storage/s3/aws_credentials.hpp"

#include <atomic>

#include "node/system.hpp"
#include "storage/s3/aws_chain.hpp"
#include "util/error.hpp"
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

// Outside EC2, a request to the metadata service would delay each anonymous job by seconds.
bool has_metadata_service() {
  if (parse_flag(node::environment_variable({"AWS_EC2_METADATA_DISABLED"})).value_or(false))
    return false;
  return !node::environment_variable({"AWS_EC2_METADATA_SERVICE_ENDPOINT"}).empty() ||
         read_small_file("/sys/class/dmi/id/sys_vendor").value_or("").starts_with("Amazon EC2") ||
         read_small_file("/sys/hypervisor/uuid").value_or("").starts_with("ec2");
}

Credentials configured_credentials(const AwsProfile& profile) {
  profile.check_exists();
  const std::string of_profile = " of the AWS profile " + quote(profile.name());
  const auto fetch = [&](IdentityKind kind, const std::string& origin, std::string_view advice) {
    try {
      return checked_credentials(fetch_identity(kind, profile), origin);
    } catch (const Error& error) {
      if (error.cause() != ErrorCause::denied) throw;
      throw with_message(
          error, fmt::format("{} gave no credentials ({}); {}", origin, error.what(), advice));
    }
  };
  if (!profile["role_arn"].empty() && profile["web_identity_token_file"].empty()) {
    return fetch(IdentityKind::profile, "the role_arn" + of_profile,
                 "check that its source may assume the role. A source that uses SSO, and "
                 "mfa_serial, need Python with botocore");
  }
  if (const auto file = profile.setting({"AWS_WEB_IDENTITY_TOKEN_FILE"}, "web_identity_token_file");
      !file.empty()) {
    return fetch(IdentityKind::web_identity, "the web identity token in " + quote(file),
                 "check the file, the role's ARN, and that the role trusts the token");
  }
  Credentials keys =
      checked_credentials({profile["aws_access_key_id"], profile["aws_secret_access_key"],
                           profile["aws_session_token"]},
                          "the keys" + of_profile);
  if (!keys.access_key_id.empty()) return keys;
  if (!profile["sso_account_id"].empty())
    return fetch(IdentityKind::sso, "the SSO login" + of_profile, "run 'aws sso login'");
  if (!profile["login_session"].empty())
    return fetch(IdentityKind::login, "the login_session" + of_profile, "run 'aws login'");
  if (!profile["credential_process"].empty()) {
    return fetch(IdentityKind::profile, "the credential_process" + of_profile,
                 "run that command to see why");
  }
  if (!node::environment_variable(
           {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"})
           .empty()) {
    return fetch(IdentityKind::container, "the container's credential service",
                 "check the AWS_CONTAINER_* variables, and the role of the task or the pod");
  }
  if (!has_metadata_service()) return {};
  try {
    return checked_credentials(fetch_identity(IdentityKind::instance, profile), "the instance");
  } catch (const Error& error) {
    if (error.cause() != ErrorCause::denied) throw;
    return {};  // An instance need not have a role.
  }
}

Credentials ambient_credentials() {
  const http::CredentialProvider provider = aws_provider;
  try {
    if (const auto found = provider != nullptr ? provider() : std::nullopt)
      return checked_credentials(*found, "botocore");
  } catch (const Error& error) {
    // The front end is exiting, and a last save still needs credentials.
    if (error.cause() != ErrorCause::cancelled) throw;
  }
  return configured_credentials(AwsProfile::read());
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
