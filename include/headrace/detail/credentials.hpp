// How a front end lends its own way to find credentials. It may change in any release.
#pragma once

#include <optional>

#include "headrace/options.hpp"

namespace headrace::detail {

/// Is asked where an engine has no callback and AWS's variables hold no key. Unset leaves it to the
/// profile files. It is called as the option `credentials` is.
using CredentialChain = std::optional<Credentials> (*)();
void set_credential_chain(CredentialChain chain);

}  // namespace headrace::detail
