#include "storage/http/target.hpp"

#include <algorithm>
#include <array>

#include "node/system.hpp"
#include "storage/http/web_url.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::storage::http {
namespace {

// No device number has this bit, so a server's number differs from every drive's.
constexpr std::uint64_t server_bit = std::uint64_t{1} << 63U;

// A way to sign URLs. Its parameters have common names, such as "st" and "policy", which in any
// other URL may select the object.
struct SigningScheme {
  std::string_view required;    // parameters that every such URL has
  std::string_view parameters;  // all that it adds; one that ends in '-' is a prefix
};

constexpr std::array<SigningScheme, 6> signing_schemes{{
    {"x-amz-signature", "x-amz-"},
    {"x-goog-signature", "x-goog-"},
    {"signature awsaccesskeyid", "signature awsaccesskeyid expires x-amz-"},
    {"signature googleaccessid", "signature googleaccessid expires"},
    {"signature key-pair-id", "signature key-pair-id expires policy"},               // CloudFront
    {"sig sv", "sig sv se st sp sr spr sip si ss srt skoid sktid skt ske sks skv"},  // Azure
}};

std::string parameter_name(std::string_view parameter) {
  return lower_case(parameter.substr(0, parameter.find('=')));
}

std::vector<std::string_view> without_signature(std::string_view query) {
  std::vector<std::string_view> parameters = split(query, '&');
  std::erase(parameters, "");
  const auto is_present = [&](std::string_view name) {
    return std::ranges::count(parameters, name, parameter_name) > 0;
  };
  for (const SigningScheme& scheme : signing_schemes) {
    if (!std::ranges::all_of(split(scheme.required, ' '), is_present)) continue;
    for (const std::string_view name : split(scheme.parameters, ' ')) {
      std::erase_if(parameters, [&](std::string_view each) {
        return name.ends_with('-') ? parameter_name(each).starts_with(name)
                                   : parameter_name(each) == name;
      });
    }
  }
  return parameters;
}

}  // namespace

TrustStore trusted_authorities() {
  std::string file =
      node::environment_variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  if (std::error_code ignored; std::filesystem::is_directory(file, ignored))
    return {.folder = std::move(file)};
  return {std::move(file), node::environment_variable({"SSL_CERT_DIR"})};
}

Target::Target(const Location& location, std::string url)
    : url_(std::move(url)),
      trust_(trusted_authorities()),
      name_(location.redacted()),
      origin_(location.origin()),
      server_(std::hash<std::string>()(origin_ + WebUrl(url_).origin()) | server_bit) {}

std::string Target::identity() const {
  std::string identity = Location::redact(url_);
  const WebUrl url(url_);
  for (const std::string_view parameter : without_signature(url.query))
    identity.append("&").append(parameter);
  return identity;
}

std::optional<Request> Target::make_request(std::string_view /*method*/,
                                            std::string_view /*query*/) {
  return Request{.url = url_, .trust = trust_};
}

std::string Target::fix_for(const Request& /*sent*/, long status,
                            const ServerError& /*error*/) const {
  if (status == 404 || status == 410) return "check the URL";
  if (status != 400 && status != 401 && status != 403) return "";
  return WebUrl(url_).query.empty() ? "check that the URL is right, and needs no login"
                                    : "if the URL is signed, it may have expired: sign it again";
}

std::string Target::cached_redirect() const {
  const std::lock_guard lock(mutex_);
  return cached_redirect_;
}

void Target::set_cached_redirect(std::string url) {
  const std::lock_guard lock(mutex_);
  cached_redirect_ = std::move(url);
}

std::string checked_endpoint(std::string_view text, std::string_view setting) {
  std::string endpoint(trim(text));
  while (endpoint.ends_with('/')) endpoint.pop_back();
  const WebUrl url(endpoint);
  if (!url.is_http() || !url.query.empty()) {
    fail(ErrorKind::argument, "{} must be a URL such as https://host:9000, with no query", setting);
  }
  return endpoint;
}

}  // namespace headrace::storage::http
