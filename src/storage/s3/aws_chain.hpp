// Fetches temporary credentials from AWS's services, with aws-c-auth.
//
// Each function blocks while the library asks that one source, and throws a denial with the cause
// if the source gives nothing. The region, the endpoints and the certificates are those of
// `profile`. The library's own chain is not used: it lacks SSO, and after a failure it goes on to
// the next source, so a job would silently run as another identity.
#pragma once

#include <cstdint>

#include "headrace/options.hpp"
#include "storage/s3/aws_profile.hpp"
#include "util/error.hpp"

namespace headrace::storage::s3 {

/// A source has given no credentials.
struct SourceFailure : Error {
  SourceFailure(std::string_view cause, std::string_view own_advice)
      : Error(ErrorKind::storage, cause, ErrorCause::denied), advice(own_advice) {}

  std::string_view advice;  ///< A literal. It is empty unless the service was not reached.
};

struct AwsRole {
  std::string arn;
  std::string session_name;
  std::string external_id;  ///< Only for `assume_role`, as is the next.
  std::uint16_t seconds = 3600;
};

Credentials assume_role(const AwsProfile& profile, const AwsRole& role, const Credentials& source);

/// Has STS exchange a token, such as a Kubernetes service account's.
Credentials exchange_web_identity(const AwsProfile& profile, const AwsRole& role,
                                  const std::string& token_file);

enum class IdentityKind : std::uint8_t {
  sso,        ///< The token that 'aws sso login' saved.
  login,      ///< The token that 'aws login' saved.
  container,  ///< The role of an ECS task, or an EKS pod's identity.
  instance,   ///< The role of an EC2 instance.
};

/// `source` names the profile that describes a login.
Credentials fetch_identity(const AwsProfile& profile, IdentityKind kind, const std::string& source);

}  // namespace headrace::storage::s3
