// The hub's files and revisions. hub_listing.cpp has its listings.
#include "hub.hpp"

#include "fail.hpp"
#include "failures.hpp"
#include "hub_cache.hpp"
#include "hub_settings.hpp"
#include "json_text.hpp"

namespace headrace {
namespace {

class HubTarget final : public Target {
 public:
  using Target::Target;

  bool is_immutable() const override { return true; }

  std::optional<Request> address(std::string_view /*query*/) override {
    if (is_offline_) {
      throw Error(ErrorKind::not_found,
                  fmt::format("{}: HF_HUB_OFFLINE is set, so it can only be read from {}; download "
                              "it there with 'hf download', or unset HF_HUB_OFFLINE",
                              name(), hub_cache_folder().string()),
                  ENOENT);
    }
    const auto credentials = login_.source->current();
    if (!credentials) return std::nullopt;
    return Request{
        .url = url_, .authority = {.token = credentials->session_token}, .trust = trust_};
  }

  bool renew(const Request& sent, long status) override {
    return status == 401 && login_.source->discard(sent.authority);
  }

  std::string fix_for(const Request& sent, long status, const Complaint& complaint) const override {
    if (complaint.code == "GatedRepo")
      return "accept the repository's terms on the hub; " + login_.advice;
    if (status == 404) return "check the repository, the revision and the file's name";
    if (status == 429 && sent.authority.token.empty())
      return "try again later, or set HF_TOKEN, since an account has a rate limit of its own";
    return status == 401 || status == 403 ? "check the repository's name; " + login_.advice : "";
  }

 private:
  const bool is_offline_ = is_hub_offline();
  const HubLogin login_ = find_hub_login();
};

}  // namespace

Link Hub::link_to(const HubAddress& address, std::string_view endpoint_path) const {
  return {network_,
          std::make_shared<HubTarget>(address.name, hub_endpoint().append(endpoint_path))};
}

Link Hub::link_to(const std::string& url) const {
  const HubAddress address(url);
  return link_to(address, address.resolve_path(address.path));
}

Reply Hub::describe_revision(const HubAddress& address) const {
  return link_to(address, address.api_path("revision")).perform({.action = "find the revision"});
}

// For a mirror that has files and no API. Even its "not found" names the commit.
std::string Hub::commit_by_file(const HubAddress& address) const {
  const bool names_file =
      address.path.find('.') != std::string::npos && !address.path.ends_with('/');
  const Link link =
      link_to(address, address.resolve_path(names_file ? address.path : "model.safetensors"));
  return link.perform({.range = Extent{0, 1}, .also_fine = 404}).header("x-repo-commit");
}

std::string Hub::find_commit(const HubAddress& address) const {
  if (is_commit(address.revision)) return address.revision;
  if (auto commit = is_hub_offline() ? cached_commit(address) : std::nullopt) return *commit;
  Reply reply;
  try {
    reply = describe_revision(address);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    std::string commit = commit_by_file(address);
    if (!is_commit(commit)) throw;
    return commit;
  }
  try {
    std::string commit = parse_json_object(reply.text, address.name, ErrorKind::format).at("sha");
    if (is_commit(commit)) return commit;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next line names the cause
  }
  throw protocol_failure(address.name, "find the revision",
                         "the reply is not the hub's; check HF_ENDPOINT");
}

std::string Hub::pin(const std::string& url) {
  const HubAddress address(url);
  return fmt::format("hf://{}{}@{}/{}", address.kind, address.repository, find_commit(address),
                     address.path);
}

}  // namespace headrace
