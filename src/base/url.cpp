#include "url.hpp"

#include <algorithm>
#include <array>

#include "fail.hpp"
#include "headrace/detail/objects.hpp"
#include "home.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view mark = "://";
constexpr std::array<std::string_view, 4> schemes{"http", "https", "s3", "hf"};

bool is_alphanumeric(char c) {
  return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

std::string with_path(const Url& url, std::string_view path) {
  return fmt::format("{}://{}{}{}{}{}{}", url.scheme, url.user, url.user.empty() ? "" : "@",
                     url.host, path, url.query.empty() ? "" : "?", url.query);
}

// Python's pathlib makes one slash of two.
void refuse_collapsed(std::string_view text) {
  const std::string scheme(text.substr(0, text.find(":/")));
  if (scheme == text || std::ranges::count(schemes, scheme) == 0) return;
  fail(
      ErrorKind::argument,
      "a location starts with '{0}:/', but a URL starts with '{0}://'; give it as a string, not as "
      "a path",
      scheme);
}

}  // namespace

Url::Url(std::string_view text) : scheme(lower_case(text.substr(0, text.find(mark)))) {
  text.remove_prefix(std::min(text.size(), scheme.size() + mark.size()));
  if (is_http()) {
    text = text.substr(0, text.find('#'));
    const std::size_t question = text.find('?');
    if (question != std::string_view::npos) query = text.substr(question + 1);
    text = text.substr(0, question);
  }
  host = text.substr(0, text.find('/'));
  path = text.substr(host.size());
  // In "hf://gpt2@main" it marks a revision.
  const std::size_t at = host.rfind('@');
  if (at == std::string_view::npos || (scheme == "hf" && host.find(':') > at)) return;
  user = host.substr(0, at);
  host.remove_prefix(at + 1);
}

bool is_url(const fs::path& location) {
  const std::string& text = location.native();
  const auto end = std::ranges::find_if_not(text, is_alphanumeric);
  return end != text.begin() && std::string_view(end, text.end()).starts_with(mark);
}

void check_location(const fs::path& location) {
  if (location.native().find('\0') != std::string::npos) {
    fail(ErrorKind::argument, "the path {} holds a NUL", quote(shown(location)));
  }
  if (!is_url(location)) return refuse_collapsed(location.native());
  const Url url(location.native());
  if (std::ranges::count(schemes, url.scheme) == 0) {
    fail(ErrorKind::argument,
         "{}:// is not supported; use a path, http://, https://, s3:// or hf://", url.scheme);
  }
  // With a slash in a password, a part of that would pass for the host.
  const std::size_t colon = url.host.find(':', url.host.starts_with('[') ? url.host.find(']') : 0);
  const bool has_bad_port = colon != std::string_view::npos &&
                            !(url.is_http() && parse_number<unsigned>(url.host.substr(colon + 1)));
  if (!url.is_http() && (has_bad_port || !url.user.empty())) {
    fail(ErrorKind::argument, "an {}:// URL takes no port, user or password; set {} instead",
         url.scheme, url.scheme == "s3" ? "the AWS variables" : "HF_ENDPOINT and HF_TOKEN");
  }
  if (url.host.empty() || has_bad_port) {
    fail(ErrorKind::argument, "an {}:// URL has no host, bucket or repository that can be read",
         url.scheme);
  }
}

void check_writable(const fs::path& location) {
  if (!is_url(location) || Url(location.native()).scheme == "s3") return;
  fail(ErrorKind::argument, "{}: cannot be written; use a path or an s3:// URL", shown(location));
}

std::string shown(const fs::path& location) {
  std::string text = location;
  if (is_url(location)) {
    const Url url(location.native());
    text = fmt::format("{}://{}{}", url.scheme, url.host, url.path);
  }
  // A signed URL that was mistyped passes for a path, or for a key.
  const std::size_t question = std::min(text.size(), text.find('?'));
  const std::string query = lower_case(text.substr(question));
  for (const std::string_view secret : {"signature=", "sig=", "token="}) {
    if (query.find(secret) != std::string::npos) return text.substr(0, question) + "?...";
  }
  return text;
}

std::string origin_of(std::string_view url) {
  const Url parts(url);
  return fmt::format("{}://{}", parts.scheme, lower_case(parts.host));
}

fs::path inside(const fs::path& folder, std::string_view name) {
  if (!is_url(folder)) return folder / name;
  const Url url(folder.native());
  return with_path(url,
                   fmt::format("{}{}{}", url.path, url.path.ends_with('/') ? "" : "/",
                               url.is_http() ? percent_encoded(name, "/") : std::string(name)));
}

fs::path parent_of(const fs::path& location) {
  if (!is_url(location)) return location.parent_path();
  const Url url(location.native());
  return with_path(url, url.path.substr(0, url.path.rfind('/')));
}

std::string file_name_of(const fs::path& location) {
  if (!is_url(location)) return location.filename();
  const Url url(location.native());
  const std::string_view name = url.path.substr(url.path.rfind('/') + 1);
  return url.is_http() ? percent_decoded(name) : std::string(name);
}

std::string percent_encoded(std::string_view text, std::string_view kept) {
  std::string out;
  for (const char c : text) {
    if (is_alphanumeric(c) || std::string_view("-._~").find(c) != std::string_view::npos ||
        kept.find(c) != std::string_view::npos) {
      out += c;
    } else {
      out += fmt::format("%{:02X}", static_cast<std::uint8_t>(c));
    }
  }
  return out;
}

std::string percent_decoded(std::string_view text) {
  std::string out;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = text[i] == '%' && i + 2 < text.size()
                          ? parse_number<std::uint8_t>(text.substr(i + 1, 2), 16)
                          : std::nullopt;
    out += byte ? static_cast<char>(*byte) : text[i];
    if (byte) i += 2;
  }
  return out;
}

bool detail::names_url(const fs::path& location) { return is_url(location); }
std::string detail::name_to_show(const fs::path& location) { return shown(location); }
fs::path detail::with_home(const fs::path& location) { return expand_home(location); }
fs::path detail::path_inside(const fs::path& folder, std::string_view name) {
  return inside(folder, name);
}

}  // namespace headrace
