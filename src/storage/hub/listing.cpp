// The files of a folder on the hub, from the pages of the API's /tree.
#include <algorithm>
#include <set>

#include "node/json_text.hpp"
#include "storage/http/failures.hpp"
#include "storage/hub/hub.hpp"
#include "storage/hub/hub_cache.hpp"
#include "storage/hub/hub_settings.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::storage::hub {
namespace {

// The hub may cut a revision's `siblings` short in a repository of this many files or more.
constexpr std::size_t unreliable_siblings = 1000;

Error not_a_listing(const HubAddress& address) {
  return http::protocol_failure(address.name, "list",
                                "the reply is not the hub's; check HF_ENDPOINT");
}

// Reads a Link header such as `<https://host/path?cursor=abc>; rel="next"`. Empty on the
// last page.
std::string next_page_of(const http::Reply& reply) {
  const std::string header = reply.header("link");
  for (const std::string_view link : split(header, '<')) {
    const std::size_t end = link.find('>');
    if (end != std::string_view::npos &&
        lower_case(link.substr(end)).find("next") != std::string::npos) {
      return std::string(link.substr(0, end));
    }
  }
  return "";
}

void add_page(std::vector<std::string>& paths, const http::Reply& reply, const HubAddress& address,
              ListDepth depth) {
  try {
    // As a member of an object, the array gets the parser's limit on depth.
    const auto page = node::parse_json_object(fmt::format(R"({{"entries":{}}})", reply.text),
                                              address.name, ErrorKind::format);
    for (const auto& entry : page.at("entries").get_ref<const nlohmann::json::array_t&>()) {
      if (depth == ListDepth::children || entry.at("type") == "file")
        paths.push_back(entry.at("path"));
    }
  } catch (const std::exception&) {
    throw not_a_listing(address);
  }
}

}  // namespace

std::optional<HubBackend::Paths> HubBackend::list_tree(const HubAddress& address,
                                                       ListDepth depth) const {
  const std::string folder = address.folder();
  const std::string tree =
      address.api_path("tree") + (folder.empty() ? "" : "/" + percent_encoded(folder));
  Paths paths;
  std::set<std::string> queries;
  for (std::string query = depth == ListDepth::recursive ? "?recursive=true" : "?recursive=false";
       ;) {
    if (!queries.insert(query).second)
      throw http::protocol_failure(address.name, "list", "the server's pages do not advance");
    const http::Reply reply =
        client_for(address, tree + query).perform({.action = "list", .accepted_status = 404});
    if (reply.status == 404) {
      if (queries.size() > 1)
        throw http::protocol_failure(address.name, "list", "a page of the listing is missing");
      const bool lacks_folder =
          !folder.empty() && http::server_error_of(reply).code == "EntryNotFound";
      return lacks_folder ? paths : list_siblings(address);
    }
    add_page(paths, reply, address, depth);
    const std::string next = next_page_of(reply);
    if (next.empty()) return paths;
    // Only the link's query is used. A mirror passes on links to the hub, where the mirror's token
    // must not go.
    query = next.substr(std::min(next.size(), next.find('?')));
  }
}

// Lists the files from the revision's description, for a mirror that has no /tree.
std::optional<HubBackend::Paths> HubBackend::list_siblings(const HubAddress& address) const {
  http::Reply reply;
  try {
    reply = describe_revision(address);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    return std::nullopt;
  }
  Paths paths;
  try {
    const auto json = node::parse_json_object(reply.text, address.name, ErrorKind::format);
    for (const auto& file : json.at("siblings")) paths.push_back(file.at("rfilename"));
  } catch (const std::exception&) {
    throw not_a_listing(address);
  }
  return paths.size() < unreliable_siblings ? std::optional(paths) : std::nullopt;
}

std::optional<HubBackend::Paths> HubBackend::paths_of(const HubAddress& address, ListDepth depth) {
  if (is_hub_offline()) {
    auto paths = cached_listing(address, depth);
    if (paths || depth == ListDepth::children) return paths;
    fail(ErrorKind::argument,
         "{}: HF_HUB_OFFLINE is set, and the hub's cache has no listing to show that it holds "
         "every file; run 'hf download' on the repository, or give the folder in {}",
         address.name, hub_cache_folder().string());
  }
  const std::string key = fmt::format("{}{}/{} {}", hub_endpoint(), address.api_path("tree"),
                                      address.folder(), depth == ListDepth::recursive);
  LatestListing& latest = latest_.get();
  std::unique_lock lock(latest.mutex);
  if (latest.key == key) return latest.paths;
  lock.unlock();
  auto paths = list_tree(address, depth);
  if (paths && address.fills_hub_cache()) save_listing(address, depth, *paths);
  lock.lock();
  latest.key = paths ? key : "";
  return latest.paths = std::move(paths);
}

std::optional<std::vector<ListEntry>> HubBackend::try_list(const Location& folder,
                                                           ListDepth depth) {
  const HubAddress address(resolve(folder));
  const auto paths = paths_of(address, depth);
  if (!paths) return std::nullopt;
  const std::string prefix =
      address.path.empty() || address.path.ends_with('/') ? address.path : address.path + '/';
  std::set<std::string> names;
  for (const std::string& path : *paths) {
    const std::size_t end =
        depth == ListDepth::recursive ? std::string::npos : path.find('/', prefix.size());
    if (path.starts_with(prefix) && std::min(end, path.size()) > prefix.size())
      names.insert(path.substr(0, end).substr(prefix.size()));
  }
  std::vector<ListEntry> listed;
  listed.reserve(names.size());
  for (const std::string& name : names) listed.push_back({name});
  return listed;
}

}  // namespace headrace::storage::hub
