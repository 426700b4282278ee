// The order in which credentials for S3 are looked for.
#pragma once

#include <memory>

#include "node/settings.hpp"
#include "storage/http/credentials.hpp"
#include "storage/s3/aws_profile.hpp"

namespace headrace::storage::s3 {

/// The credentials of the engine's callback, else of AWS's variables, else of the front end's
/// provider, else of the first identity that is configured. With none of those they are empty, and
/// requests go unsigned.
std::shared_ptr<http::CredentialSource> find_aws_credentials(const node::Settings& settings,
                                                             const AwsProfile& profile);
/// Sets that provider, for the whole process. It returns empty credentials if it has looked
/// everywhere and found none.
void set_aws_credential_provider(http::CredentialProvider provider);

/// Whether this machine is an EC2 instance whose metadata service may be asked for a role.
bool has_metadata_service();

}  // namespace headrace::storage::s3
