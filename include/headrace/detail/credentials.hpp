// How a front end lends its own way to find credentials. It may change in any release.
#pragma once

#include <optional>

#include "headrace/options.hpp"

namespace headrace::detail {

/// Is asked where an engine has no callback and AWS's variables hold no key. Unset leaves it to the
/// profile files. It is called as the option `credentials` is.
using CredentialChain = std::optional<Credentials> (*)();
void set_credential_chain(CredentialChain chain);

/// `client` has huggingface_hub refresh or exchange the hub's token, and returns that as
/// `session_token`. It is asked only for a saved token that is about to expire, and for OIDC.
void set_hub_client(CredentialChain client);

}  // namespace headrace::detail
