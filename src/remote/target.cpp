#include "target.hpp"

#include <algorithm>
#include <array>

#include "fail.hpp"
#include "system.hpp"
#include "text.hpp"
#include "url.hpp"

namespace headrace {
namespace {

// Those of S3, Google Cloud Storage, CloudFront and Azure.
bool is_of_signature(std::string_view parameter) {
  constexpr std::array<std::string_view, 23> names{"awsaccesskeyid",
                                                   "googleaccessid",
                                                   "signature",
                                                   "expires",
                                                   "policy",
                                                   "key-pair-id",
                                                   "sig",
                                                   "se",
                                                   "st",
                                                   "sp",
                                                   "sv",
                                                   "sr",
                                                   "spr",
                                                   "sip",
                                                   "si",
                                                   "ss",
                                                   "srt",
                                                   "skoid",
                                                   "sktid",
                                                   "skt",
                                                   "ske",
                                                   "sks",
                                                   "skv"};
  const std::string name = lower_case(parameter.substr(0, parameter.find('=')));
  return name.starts_with("x-amz-") || name.starts_with("x-goog-") ||
         std::ranges::count(names, name) > 0;
}

}  // namespace

Target::Target(std::string name, std::string url)
    : url_(std::move(url)),
      trust_{variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}),
             variable({"SSL_CERT_DIR"})},
      name_(std::move(name)),
      server_(std::hash<std::string>()(origin_of(name_) + origin_of(url_)) | std::uint64_t{1}
                                                                                 << 63U) {
  if (std::error_code ignored; std::filesystem::is_directory(trust_.file, ignored)) {
    trust_ = {"", trust_.file};
  }
}

std::string Target::identity() const {
  std::string identity = shown(url_);
  for (const std::string_view parameter : split(Url(url_).query, '&')) {
    if (!parameter.empty() && !is_of_signature(parameter)) identity.append("&").append(parameter);
  }
  return identity;
}

std::optional<Request> Target::address(std::string_view /*query*/) {
  return Request{.url = url_, .trust = trust_};
}

std::string Target::fix_for(const Request& /*sent*/, long status,
                            const Complaint& /*complaint*/) const {
  if (status == 404 || status == 410) return "check the URL";
  if (status != 400 && status != 401 && status != 403) return "";
  return Url(url_).query.empty() ? "check that the URL is right, and needs no login"
                                 : "if the URL is signed, it may have expired: sign it again";
}

std::string Target::shortcut() const {
  const std::lock_guard lock(mutex_);
  return shortcut_;
}

void Target::set_shortcut(std::string url) {
  const std::lock_guard lock(mutex_);
  shortcut_ = std::move(url);
}

std::string checked_endpoint(std::string_view text, std::string_view origin) {
  std::string endpoint(trim(text));
  while (endpoint.ends_with('/')) endpoint.pop_back();
  const Url url(endpoint);
  if (!is_url(endpoint) || !url.is_http() || url.host.empty() || !url.query.empty()) {
    fail(ErrorKind::argument, "{} must be a URL such as https://host:9000, with no query", origin);
  }
  return endpoint;
}

}  // namespace headrace
