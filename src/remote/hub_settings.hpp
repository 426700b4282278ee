// The variables and files that configure huggingface_hub, which hf:// follows. Each call reads them
// again.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "credentials.hpp"

namespace headrace {

/// The hub's URL, or a mirror's, with no trailing slash.
std::string hub_endpoint();
/// Whether no request may go to the hub.
bool is_hub_offline();
/// The folder that huggingface_hub downloads into.
std::filesystem::path hub_cache_folder();

struct HubLogin {
  /// Gives the token as `session_token`, which is empty for anonymous access.
  std::shared_ptr<CredentialSource> source;
  /// What to tell a user whom the hub refuses.
  std::string advice;
};

HubLogin find_hub_login();

}  // namespace headrace
