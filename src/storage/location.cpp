#include "storage/location.hpp"

#include <algorithm>

#include "storage/http/web_url.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/mount_trial.hpp"
#include "util/text.hpp"

namespace headrace::storage {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view scheme_end = "://";
constexpr BackendTraits local_traits{.is_writable = true, .lists_folders = true};

bool is_alphanumeric(char c) {
  return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

const Scheme* find_scheme(std::string_view name) {
  const auto found = std::ranges::find(schemes(), name, &Scheme::name);
  return found == schemes().end() ? nullptr : *found;
}

std::string scheme_name_in(std::string_view url) {
  return lower_case(url.substr(0, url.find(scheme_end)));
}

// Such as "http://, https:// or s3://", of the schemes that `is_wanted` accepts.
std::string scheme_list(bool (*is_wanted)(const Scheme&)) {
  std::string list;
  for (const Scheme* scheme : schemes()) {
    if (is_wanted(*scheme)) list += fmt::format("{}{}://", list.empty() ? "" : ", ", scheme->name);
  }
  if (const std::size_t last = list.rfind(", "); last != std::string::npos)
    list.replace(last, 2, " or ");
  return list;
}

// Python's pathlib turns "s3://bucket" into "s3:/bucket".
void check_not_collapsed_url(std::string_view path) {
  const std::size_t end = path.find(":/");
  if (end == std::string_view::npos || find_scheme(path.substr(0, end)) == nullptr) return;
  fail(
      ErrorKind::argument,
      "a location starts with '{0}:/', but a URL starts with '{0}://'; give it as a string, not as "
      "a path",
      path.substr(0, end));
}

// Splits "scheme://user@host/path" and checks nothing. `scheme` is null if it is unknown.
Url split_key_url(const Scheme* scheme, std::string_view text) {
  text.remove_prefix(text.find(scheme_end) + scheme_end.size());
  const std::string_view host = text.substr(0, text.find('/'));
  Url url{
      .scheme = scheme, .host = std::string(host), .path = std::string(text.substr(host.size()))};
  const std::size_t at = host.rfind('@');
  const bool marks_revision =
      scheme != nullptr && scheme->syntax == UrlSyntax::revisioned_key && host.find(':') > at;
  if (at != std::string_view::npos && !marks_revision) {
    url.user = host.substr(0, at);
    url.host = host.substr(at + 1);
  }
  return url;
}

// These errors do not quote the URL: with a slash in a password, some of that passes for the host.
Url parse_url(std::string_view text) {
  const std::string name = scheme_name_in(text);
  const Scheme* const scheme = find_scheme(name);
  if (scheme == nullptr) {
    fail(ErrorKind::argument, "{}:// is not supported; use a path, {}", name,
         scheme_list([](const Scheme&) { return true; }));
  }
  Url url;
  if (scheme->syntax != UrlSyntax::web) {
    url = split_key_url(scheme, text);
    if (url.host.find(':') != std::string::npos || !url.user.empty()) {
      fail(ErrorKind::argument, "an {}:// URL takes no port, user or password; set {} instead",
           name, scheme->configured_by);
    }
  } else {
    http::WebUrl web(text);
    url = {scheme, std::move(web.user), std::move(web.host), std::move(web.path),
           std::move(web.query)};
  }
  if (url.host.empty()) {
    fail(ErrorKind::argument, "an {}:// URL has no host, bucket or repository that can be read",
         name);
  }
  return url;
}

// A signed URL that was mistyped passes for a path, or for a key.
std::string without_signed_query(std::string text) {
  const std::size_t question = std::min(text.size(), text.find('?'));
  const std::string query = lower_case(text.substr(question));
  for (const std::string_view secret : {"signature=", "sig=", "token="}) {
    if (query.find(secret) != std::string::npos) return text.substr(0, question) + "?...";
  }
  return text;
}

std::string redacted_url(std::string_view scheme, const Url& url) {
  return without_signed_query(fmt::format("{}://{}{}", scheme, url.host, url.path));
}

}  // namespace

Location Location::parse(const fs::path& text) {
  if (text.empty()) fail(ErrorKind::argument, "the path is empty");
  Location location = from_text(text);
  return location.text().starts_with('~') ? local(expand_home(text)) : std::move(location);
}

Location Location::from_text(const fs::path& text) {
  if (text.native().find('\0') != std::string::npos)
    fail(ErrorKind::argument, "the path {} holds a NUL", quote(redact(text.native())));
  if (is_url(text.native())) return of(parse_url(text.native()));
  check_not_collapsed_url(text.native());
  return local(text);
}

Location Location::local(fs::path path) {
  Location location;
  location.path_ = std::move(path);
  return location;
}

Location Location::of(Url url) {
  std::string text =
      fmt::format("{}://{}{}{}{}{}{}", url.scheme->name, url.user, url.user.empty() ? "" : "@",
                  url.host, url.path, url.query.empty() ? "" : "?", url.query);
  Location location;
  location.url_ = std::make_shared<const ParsedUrl>(ParsedUrl{std::move(url), std::move(text)});
  return location;
}

Location Location::with_url_path(std::string_view path) const {
  Url changed = url();
  changed.path = path;
  return of(std::move(changed));
}

bool Location::is_url(std::string_view text) {
  const auto* const end = std::ranges::find_if_not(text, is_alphanumeric);
  return end != text.begin() && std::string_view(end, text.end()).starts_with(scheme_end);
}

std::string Location::redact(std::string_view text) {
  if (!is_url(text)) return without_signed_query(std::string(text));
  const std::string name = scheme_name_in(text);
  const Scheme* const scheme = find_scheme(name);
  if (scheme != nullptr && scheme->syntax == UrlSyntax::web)
    text = text.substr(0, text.find_first_of("?#"));
  return redacted_url(name, split_key_url(scheme, text));
}

std::string Location::redacted() const {
  return is_local() ? without_signed_query(path_) : redacted_url(url().scheme->name, url());
}

const BackendTraits& Location::traits() const {
  return is_local() ? local_traits : url().scheme->traits;
}

void Location::check_writable() const {
  if (is_local()) check_mount_writable(absolute().path());
  if (traits().is_writable) return;
  fail(ErrorKind::argument, "{}: cannot be written; use a path or an {} URL", redacted(),
       scheme_list([](const Scheme& scheme) { return scheme.traits.is_writable; }));
}

// A URL must not reach the file system, which would take it for a relative path.
const fs::path& Location::path() const {
  if (!is_local()) fail(ErrorKind::argument, "{}: is a URL, and a path is needed", redacted());
  return path_;
}

std::string Location::origin() const {
  return is_local() ? "" : fmt::format("{}://{}", url().scheme->name, lower_case(url().host));
}

Location Location::operator/(std::string_view name) const {
  if (is_local()) return local(path_ / name);
  const bool is_web = url().scheme->syntax == UrlSyntax::web;
  return with_url_path(fmt::format("{}{}{}", url().path, url().path.ends_with('/') ? "" : "/",
                                   is_web ? percent_encoded(name, "/") : std::string(name)));
}

Location Location::parent() const {
  if (is_local()) return local(path_.parent_path());
  return with_url_path(std::string_view(url().path).substr(0, url().path.rfind('/')));
}

std::string Location::name() const {
  if (is_local()) return path_.filename();
  const std::string last = url().path.substr(url().path.rfind('/') + 1);
  return url().scheme->syntax == UrlSyntax::web ? percent_decoded(last) : last;
}

bool Location::names_folder() const {
  const std::string last = name();
  return last.empty() || (is_local() && (last == "." || last == ".."));
}

Location Location::absolute() const {
  if (!is_local()) return name().empty() ? parent() : *this;
  if (empty()) fail(ErrorKind::argument, "the path is empty");
  std::error_code error;
  const fs::path whole = fs::absolute(path_, error);
  if (error) throw system_failure(path_.string(), "find the current folder", error.value());
  return local(whole.has_filename() ? whole : whole.parent_path());
}

Location Location::canonical() const {
  if (!is_local()) return *this;
  std::error_code error;
  fs::path real = fs::weakly_canonical(path_, error);
  return error ? *this : local(std::move(real));
}

std::strong_ordering Location::operator<=>(const Location& other) const {
  if (is_local() != other.is_local()) return other.is_local() <=> is_local();
  return is_local() ? path_ <=> other.path_ : text() <=> other.text();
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

}  // namespace headrace::storage
