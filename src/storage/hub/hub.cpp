// HubBackend's files and revisions. listing.cpp has its listings.
#include "storage/hub/hub.hpp"

#include "node/json_text.hpp"
#include "storage/http/failures.hpp"
#include "storage/http/http_store.hpp"
#include "storage/hub/hub_cache.hpp"
#include "storage/hub/hub_download.hpp"
#include "storage/hub/hub_settings.hpp"
#include "util/error.hpp"

namespace headrace::storage::hub {
namespace {

class HubTarget final : public http::Target {
 public:
  using http::Target::Target;

  bool is_immutable() const override { return true; }

  std::optional<http::Request> make_request(std::string_view /*method*/,
                                            std::string_view /*query*/) override {
    if (is_offline_) {
      throw Error(ErrorKind::not_found,
                  fmt::format("{}: HF_HUB_OFFLINE is set, so it can only be read from {}; download "
                              "it there with 'hf download', or unset HF_HUB_OFFLINE",
                              name(), hub_cache_folder().string()),
                  ENOENT);
    }
    const auto credentials = login_.source->current();
    if (!credentials) return std::nullopt;
    http::Request request{.url = url_, .trust = trust_};
    if (!credentials->session_token.empty())
      request.auth = {http::Authentication::Kind::bearer, credentials->session_token};
    return request;
  }

  bool renew(const http::Request& sent, long status) override {
    return status == 401 && login_.source->discard(sent.auth);
  }

  std::string fix_for(const http::Request& sent, long status,
                      const http::ServerError& error) const override {
    if (error.code == "GatedRepo")
      return "accept the repository's terms on the hub; " + login_.advice;
    if (status == 404) return "check the repository, the revision and the file's name";
    if (status == 429 && sent.auth.kind == http::Authentication::Kind::none)
      return "try again later, or set HF_TOKEN, since an account has a rate limit of its own";
    return status == 401 || status == 403 ? "check the repository's name; " + login_.advice : "";
  }

 private:
  const bool is_offline_ = is_hub_offline();
  const HubLogin login_ = find_hub_login();
};

std::shared_ptr<Backend> make_hub_backend(const BackendContext& context) {
  return std::make_shared<HubBackend>(context);
}

}  // namespace

const Scheme hub_scheme{"hf",
                        UrlSyntax::revisioned_key,
                        {.is_remote = true, .lists_folders = true},
                        "HF_ENDPOINT and HF_TOKEN",
                        make_hub_backend};

http::RetryingClient HubBackend::client_for(const HubAddress& address,
                                            std::string_view endpoint_path) const {
  return {context_.network,
          std::make_shared<HubTarget>(address.location, hub_endpoint().append(endpoint_path))};
}

http::Reply HubBackend::describe_revision(const HubAddress& address) const {
  return client_for(address, address.api_path("revision")).perform({.action = "find the revision"});
}

// Finds the commit on a mirror that has files and no API. Even its "not found" names the commit.
std::string HubBackend::commit_by_file(const HubAddress& address) const {
  const bool names_file =
      address.path.find('.') != std::string::npos && !address.path.ends_with('/');
  const http::RetryingClient client =
      client_for(address, address.resolve_path(names_file ? address.path : "model.safetensors"));
  return client.perform({.range = Extent{0, 1}, .accepted_status = 404}).header("x-repo-commit");
}

std::string HubBackend::find_commit(const HubAddress& address) const {
  if (is_commit(address.revision)) return address.revision;
  if (auto commit = is_hub_offline() ? cached_commit(address) : std::nullopt) return *commit;
  http::Reply reply;
  try {
    reply = describe_revision(address);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    std::string commit = commit_by_file(address);
    if (!is_commit(commit)) throw;
    return commit;
  }
  try {
    std::string commit =
        node::parse_json_object(reply.text, address.name, ErrorKind::format).at("sha");
    if (is_commit(commit)) return commit;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next line names the cause
  }
  throw http::protocol_failure(address.name, "find the revision",
                               "the reply is not the hub's; check HF_ENDPOINT");
}

Location HubBackend::resolve(const Location& location) {
  const HubAddress address(location);
  const std::string commit = find_commit(address);
  if (commit != address.revision && !is_hub_offline()) save_ref(address, commit);
  return address.at(commit);
}

std::unique_ptr<Store> HubBackend::open(const Location& file, Opening /*opening*/) {
  check_names_object(file);
  const HubAddress address(resolve(file));
  auto downloaded = cached_file(address);
  http::RetryingClient client = client_for(address, address.resolve_path(address.path));
  if (!downloaded) {
    auto object = std::make_unique<http::HttpStore>(client);
    downloaded = reuse_blob(address, *object);
    // The node's cache, if there is one, keeps the object instead.
    const bool fills = address.fills_hub_cache() && context_.network->settings().cache_dir.empty();
    if (!downloaded && !fills) return object;
    if (!downloaded) return with_hub_cache(std::move(object), address, context_);
  }
  return open_hub_file(std::move(client),
                       context_.local->open(Location::local(*downloaded), Opening::immutable));
}

}  // namespace headrace::storage::hub
