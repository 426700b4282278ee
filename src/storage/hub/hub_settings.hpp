// The variables and files that configure huggingface_hub, which hf:// follows. Each call reads them
// again.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "storage/http/credentials.hpp"

namespace headrace::storage::hub {

/// The hub's URL, or a mirror's, with no trailing slash.
std::string hub_endpoint();
/// Whether no request may go to the hub.
bool is_hub_offline();
/// The folder that huggingface_hub downloads into.
std::filesystem::path hub_cache_folder();

struct HubLogin {
  /// Gives the token as `session_token`, which is empty for anonymous access.
  std::shared_ptr<http::CredentialSource> source;
  /// What to tell a user whom the hub refuses.
  std::string advice;
};

HubLogin find_hub_login();

/// Sets the front end's provider, for the whole process. It has huggingface_hub refresh or exchange
/// the token, and returns that as `session_token`. It is asked only for a saved token that is about
/// to expire, and for OIDC.
void set_hub_token_provider(http::CredentialProvider provider);

}  // namespace headrace::storage::hub
