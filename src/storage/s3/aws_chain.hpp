// Fetches temporary credentials with aws-c-auth.
#pragma once

#include <cstdint>

#include "headrace/options.hpp"
#include "storage/s3/aws_profile.hpp"

namespace headrace::storage::s3 {

enum class IdentityKind : std::uint8_t {
  profile,       ///< The profile's role_arn, or else its credential_process.
  web_identity,  ///< A token file that STS exchanges, as for a Kubernetes service account.
  sso,           ///< The token that 'aws sso login' saved.
  login,         ///< The token that 'aws login' saved.
  container,     ///< The role of an ECS task, or an EKS pod's identity.
  instance,      ///< The role of an EC2 instance.
};

/// Blocks while the library asks that one source. Throws the library's cause if it gives nothing.
/// The library's own chain is not used: it lacks SSO, and after a failure it goes on to the next
/// source, so a job would silently run as another identity.
Credentials fetch_identity(IdentityKind kind, const AwsProfile& profile);

}  // namespace headrace::storage::s3
