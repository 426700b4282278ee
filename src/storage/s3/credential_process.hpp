// Runs an AWS profile's credential_process.
#pragma once

#include <string_view>

#include "headrace/options.hpp"

namespace headrace::storage::s3 {

/// Throws a denial with the cause if the program gives no credentials.
///
/// The command is split at spaces and quotes, as the AWS CLI splits it. aws-c-auth would pass it to
/// a shell, where `$` and `&` change the arguments, and would discard the program's message.
Credentials run_credential_process(std::string_view command);

}  // namespace headrace::storage::s3
