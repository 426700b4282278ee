#include "storage/hub/address.hpp"

#include <algorithm>

#include "util/error.hpp"

namespace headrace::storage::hub {
namespace {

// Removes the text up to the first slash, and the slash.
std::string_view take_segment(std::string_view& text) {
  const std::string_view segment = text.substr(0, text.find('/'));
  text.remove_prefix(std::min(text.size(), segment.size() + 1));
  return segment;
}

}  // namespace

HubAddress::HubAddress(const Location& url) : location(url), name(url.redacted()) {
  const std::string text = url.url().host + url.url().path;
  std::string_view rest = text;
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

std::string HubAddress::resolve_path(std::string_view file) const {
  return fmt::format("/{}{}/resolve/{}/{}", kind, repository, percent_encoded(revision),
                     percent_encoded(file, "/"));
}

std::string HubAddress::api_path(std::string_view call) const {
  return fmt::format("/api/{}{}/{}/{}", kind.empty() ? "models/" : kind, repository, call,
                     percent_encoded(revision));
}

Location HubAddress::at(std::string_view commit) const {
  return Location::from_text(
      fmt::format("{}://{}{}@{}/{}", location.url().scheme->name, kind, repository, commit, path));
}

bool is_commit(std::string_view revision) {
  return revision.size() == 40 &&
         revision.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace headrace::storage::hub
