#include "target.hpp"

#include <algorithm>
#include <array>

#include "fail.hpp"
#include "system.hpp"
#include "text.hpp"
#include "url.hpp"

namespace headrace {
namespace {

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

std::string name_of(std::string_view parameter) {
  return lower_case(parameter.substr(0, parameter.find('=')));
}

std::vector<std::string_view> without_signature(std::string_view query) {
  std::vector<std::string_view> parameters = split(query, '&');
  std::erase(parameters, "");
  const auto is_present = [&](std::string_view name) {
    return std::ranges::count(parameters, name, name_of) > 0;
  };
  for (const SigningScheme& scheme : signing_schemes) {
    if (!std::ranges::all_of(split(scheme.required, ' '), is_present)) continue;
    for (const std::string_view name : split(scheme.parameters, ' ')) {
      std::erase_if(parameters, [&](std::string_view each) {
        return name.ends_with('-') ? name_of(each).starts_with(name) : name_of(each) == name;
      });
    }
  }
  return parameters;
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
    trust_ = {.folder = trust_.file};
  }
}

std::string Target::identity() const {
  std::string identity = shown(url_);
  for (const std::string_view parameter : without_signature(Url(url_).query))
    identity.append("&").append(parameter);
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
