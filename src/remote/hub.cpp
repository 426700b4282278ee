#include "hub.hpp"

#include <algorithm>
#include <set>

#include "fail.hpp"
#include "failures.hpp"
#include "json_text.hpp"
#include "text.hpp"
#include "url.hpp"

namespace headrace {
namespace {

bool is_commit(std::string_view revision) {
  return revision.size() == 40 &&
         revision.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string endpoint() {
  const std::string given = variable({"HF_ENDPOINT"});
  return given.empty() ? "https://huggingface.co" : checked_endpoint(given, "HF_ENDPOINT");
}

// Else where 'hf auth login' leaves it.
std::string token() {
  std::string text = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (text.empty()) {
    std::filesystem::path path = variable({"XDG_CACHE_HOME"});
    path = (path.empty() ? std::filesystem::path(variable({"HOME"})) / ".cache" : path) /
           "huggingface";
    if (const std::string home = variable({"HF_HOME"}); !home.empty()) path = home;
    const std::string named = variable({"HF_TOKEN_PATH"});
    text = read_small_file(expand_home(named.empty() ? (path / "token").string() : named))
               .value_or("");
  }
  text = std::string(trim(text));
  if (printable(text) != text) {
    fail(ErrorKind::argument,
         "the hub's token holds a control character; check HF_TOKEN, or log in again");
  }
  return text;
}

class HubTarget final : public Target {
 public:
  using Target::Target;

  bool is_immutable() const override { return true; }

  std::optional<Request> address(std::string_view /*query*/) override {
    return Request{.url = url_, .authority = {.token = token_}, .trust = trust_};
  }

  std::string fix_for(const Request& /*sent*/, long status,
                      const Complaint& complaint) const override {
    if (complaint.code == "GatedRepo") {
      return "accept the repository's terms on the hub, and set HF_TOKEN to that account's token";
    }
    if (status == 404) return "check the repository, the revision and the file's name";
    if (status != 401 && status != 403) return "";
    return token_.empty()
               ? "check the repository's name; if it is private or gated, set HF_TOKEN"
               : "check the repository's name, and that HF_TOKEN is valid and may read it";
  }

 private:
  const std::string token_ = token();
};

// Takes the text up to the first slash off, and that too.
std::string_view take_segment(std::string_view& text) {
  const std::string_view segment = text.substr(0, text.find('/'));
  text.remove_prefix(std::min(text.size(), segment.size() + 1));
  return segment;
}

}  // namespace

struct Hub::Address {
  explicit Address(const std::string& url) : name(shown(url)) {
    std::string_view rest = std::string_view(url).substr(url.find("://") + 3);
    for (const std::string_view prefix : {"datasets/", "spaces/", "models/"}) {
      if (!rest.starts_with(prefix)) continue;
      kind = prefix == "models/" ? "" : prefix;
      rest.remove_prefix(prefix.size());
      break;
    }
    repository = take_segment(rest);
    if (!rest.empty() && repository.find('@') == std::string::npos)
      repository.append("/").append(take_segment(rest));
    if (const std::size_t at = repository.find('@'); at != std::string::npos) {
      revision = percent_decoded(repository.substr(at + 1));
      repository.resize(at);
    }
    if (revision == "refs" && (rest.starts_with("pr/") || rest.starts_with("convert/"))) {
      revision.append("/").append(take_segment(rest));
      revision.append("/").append(take_segment(rest));
    }
    path = rest;
    const std::string whole = fmt::format("/{}/{}/{}/", repository, revision, path);
    if (repository.empty() || revision.empty() || percent_encoded(repository, "/") != repository ||
        whole.find("/../") != std::string::npos) {
      fail(ErrorKind::argument, "{}: is not of the form hf://org/repo[@revision][/path]", name);
    }
  }

  std::string file_path(std::string_view file) const {
    return fmt::format("/{}{}/resolve/{}/{}", kind, repository, percent_encoded(revision),
                       percent_encoded(file, "/"));
  }

  std::string name;
  std::string kind;
  std::string repository;
  std::string revision = "main";
  std::string path;
};

Link Hub::link_to(const Address& address, std::string_view endpoint_path) const {
  return {network_, std::make_shared<HubTarget>(address.name, endpoint().append(endpoint_path))};
}

Link Hub::link_to(const std::string& url) const {
  const Address address(url);
  return link_to(address, address.file_path(address.path));
}

Hub::Commit Hub::describe(const Address& address) {
  Commit commit{endpoint() + address.kind + address.repository};
  Latest& latest = latest_.get();
  std::unique_lock lock(latest.mutex);
  if (latest.commit.repository == commit.repository && latest.commit.id == address.revision)
    return latest.commit;
  lock.unlock();

  const std::string path =
      fmt::format("/api/{}{}/revision/{}", address.kind.empty() ? "models/" : address.kind,
                  address.repository, percent_encoded(address.revision));
  const Reply reply = link_to(address, path).perform({.action = "find the revision"});
  try {
    const auto json = parse_json_object(reply.text, address.name, ErrorKind::format);
    commit.id = json.at("sha");
    for (const auto& file : json.at("siblings")) commit.files.push_back(file.at("rfilename"));
  } catch (const std::exception&) {
    commit.id.clear();
  }
  if (!is_commit(commit.id)) {
    throw protocol_failure(address.name, "find the revision",
                           "the reply is not the hub's; check HF_ENDPOINT");
  }
  lock.lock();
  return latest.commit = commit;
}

// For a mirror that has files and no API. Even its "not found" names the commit.
std::string Hub::commit_by_file(const Address& address) const {
  const bool names_file =
      address.path.find('.') != std::string::npos && !address.path.ends_with('/');
  const Link link =
      link_to(address, address.file_path(names_file ? address.path : "model.safetensors"));
  return link.perform({.range = Extent{0, 1}, .also_fine = 404}).header("x-repo-commit");
}

std::string Hub::pin(const std::string& url) {
  const Address address(url);
  std::string commit = address.revision;
  try {
    if (!is_commit(commit)) commit = describe(address).id;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    commit = commit_by_file(address);
    if (!is_commit(commit)) throw;
  }
  return fmt::format("hf://{}{}@{}/{}", address.kind, address.repository, commit, address.path);
}

std::optional<std::vector<ListedObject>> Hub::list(const std::string& folder,
                                                   ObjectSpace::Reach reach) {
  const Address address(folder);
  const std::string prefix =
      address.path.empty() || address.path.ends_with('/') ? address.path : address.path + '/';
  std::set<std::string> names;
  try {
    for (const std::string& file : describe(address).files) {
      const std::size_t end =
          reach == ObjectSpace::Reach::all ? std::string::npos : file.find('/', prefix.size());
      if (file.starts_with(prefix) && std::min(end, file.size()) > prefix.size())
        names.insert(file.substr(0, end).substr(prefix.size()));
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found) throw;
    return std::nullopt;
  }
  std::vector<ListedObject> listed;
  listed.reserve(names.size());
  for (const std::string& name : names) listed.push_back({name});
  return listed;
}

}  // namespace headrace
