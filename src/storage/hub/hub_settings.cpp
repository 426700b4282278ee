#include "storage/hub/hub_settings.hpp"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <ctime>

#include "node/system.hpp"
#include "storage/http/target.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace headrace::storage::hub {
namespace {

namespace fs = std::filesystem;

// huggingface_hub refreshes a token that has less than this many seconds left.
constexpr std::time_t refresh_margin = std::time_t{24} * 3600;

std::atomic<http::CredentialProvider> hub_token_provider = nullptr;

bool is_on(std::initializer_list<const char*> names) {
  return parse_flag(node::environment_variable(names)).value_or(false);
}

// Replaces $NAME and ${NAME}, as huggingface_hub does. A variable that is not set stays as it is.
std::string with_variables_expanded(std::string text) {
  for (std::size_t at = 0; (at = text.find('$', at)) != std::string::npos;) {
    const bool has_braces = text[at + 1] == '{';
    const std::size_t begin = at + (has_braces ? 2 : 1);
    std::size_t end = begin;
    while (std::isalnum(static_cast<unsigned char>(text[end])) != 0 || text[end] == '_') ++end;
    const std::string value = node::environment_variable({text.substr(begin, end - begin).c_str()});
    const bool is_replaced = !value.empty() && (!has_braces || text[end] == '}');
    if (is_replaced) text.replace(at, end - at + (has_braces ? 1 : 0), value);
    at += is_replaced ? value.size() : 1;
  }
  return text;
}

fs::path path_from(std::initializer_list<const char*> names, const fs::path& usual) {
  const std::string given = node::environment_variable(names);
  std::error_code ignored;
  return fs::absolute(with_variables_expanded(expand_home(given.empty() ? usual : fs::path(given))),
                      ignored);
}

fs::path home_folder() {
  const fs::path caches = path_from({"XDG_CACHE_HOME"}, "~/.cache");
  return path_from({"HF_HOME"}, caches / "huggingface");
}

Credentials bearer(std::string_view text) {
  const std::string token(trim(text));
  if (printable(token) != token) {
    fail(ErrorKind::argument,
         "the hub's token holds a control character; check HF_TOKEN, or log in again");
  }
  return {.session_token = token};
}

// The token that 'hf auth login' saved: the profile's, or else the active one.
struct SavedToken {
  SavedToken(const fs::path& active_file, const std::string& profile) {
    if (profile.empty()) token = trim(read_small_file(active_file).value_or(""));
    const fs::path stored = active_file.parent_path() / "stored_tokens";
    for (auto& [name, values] : http::parse_ini(read_small_file(stored).value_or(""))) {
      if (profile.empty() ? values["hf_token"] != token : name != "oauth-" + profile) continue;
      token = values["hf_token"];
      expires_at = parse_number<std::time_t>(values["expires_at"]);
    }
  }

  bool expires_within(std::time_t seconds) const {
    return expires_at && *expires_at < std::time(nullptr) + seconds;
  }

  std::string token;
  std::optional<std::time_t> expires_at;
};

// Unset in the command, and where huggingface_hub is not installed.
std::optional<Credentials> ask_provider() {
  const http::CredentialProvider provider = hub_token_provider;
  return provider != nullptr ? provider() : std::nullopt;
}

Credentials exchanged_token() {
  if (const auto found = ask_provider()) return bearer(found->session_token);
  fail(ErrorKind::argument,
       "HF_OIDC_RESOURCE is set, which only Python with huggingface_hub follows; unset it, and set "
       "HF_TOKEN to what 'hf auth token' prints");
}

HubLogin saved_login(const std::string& profile) {
  const fs::path file = path_from({"HF_TOKEN_PATH"}, home_folder() / "token");
  const SavedToken saved(file, profile);
  if (saved.token.empty()) {
    return {std::make_shared<http::CredentialSource>(Credentials()),
            profile.empty() ? "if it is private or gated, set HF_TOKEN"
                            : fmt::format("HF_PROFILE is {}, which is not in {}", quote(profile),
                                          (file.parent_path() / "stored_tokens").string())};
  }
  const auto read_fresh = [file, profile] {
    // huggingface_hub saves the token that it refreshes.
    if (SavedToken(file, profile).expires_within(refresh_margin)) ask_provider();
    return bearer(SavedToken(file, profile).token);
  };
  return {std::make_shared<http::CredentialSource>(read_fresh),
          saved.expires_within(0)
              ? "the saved token has expired: 'hf auth whoami' refreshes it, or log in again"
              : "check that the saved token is valid and may read it, or set HF_TOKEN"};
}

}  // namespace

void set_hub_token_provider(http::CredentialProvider provider) { hub_token_provider = provider; }

std::string hub_endpoint() {
  const std::string given = node::environment_variable({"HF_ENDPOINT"});
  return given.empty() ? "https://huggingface.co" : http::checked_endpoint(given, "HF_ENDPOINT");
}

bool is_hub_offline() { return is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}); }

fs::path hub_cache_folder() {
  return path_from({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home_folder() / "hub");
}

HubLogin find_hub_login() {
  if (is_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) {
    return {std::make_shared<http::CredentialSource>(Credentials()),
            "if it is private or gated, unset HF_HUB_DISABLE_IMPLICIT_TOKEN"};
  }
  if (const std::string profile = node::environment_variable({"HF_PROFILE"}); !profile.empty())
    return saved_login(profile);
  if (!node::environment_variable({"HF_OIDC_RESOURCE"}).empty()) {
    return {std::make_shared<http::CredentialSource>(exchanged_token),
            "check that HF_OIDC_RESOURCE may read it"};
  }
  const Credentials given =
      bearer(node::environment_variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}));
  if (given.session_token.empty()) return saved_login("");
  return {std::make_shared<http::CredentialSource>(given),
          "check that HF_TOKEN is valid and may read it"};
}

}  // namespace headrace::storage::hub
