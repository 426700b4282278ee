#include "storage/http/failures.hpp"

#include <algorithm>
#include <cerrno>
#include <map>
#include <pugixml.hpp>

#include "storage/http/web_url.hpp"
#include "storage/location.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"
#include "util/text.hpp"

namespace headrace::storage::http {
namespace {

// A server's message may quote the request, with its credentials and its signed query.
std::string without_secrets(std::string text, const Request& sent, const Reply& reply) {
  constexpr std::size_t shortest = 6;
  constexpr std::size_t longest_text = 300;
  std::vector<std::string> secrets = sent.auth.secrets;
  secrets.insert(secrets.end(), {sent.auth.token, sent.auth.key_id});
  for (const WebUrl& url : {WebUrl(sent.url), WebUrl(reply.url)}) {
    secrets.emplace_back(url.user.substr(url.user.find(':') + 1));
    for (const std::string_view parameter : split(url.query, '&')) {
      secrets.emplace_back(parameter.substr(parameter.find('=') + 1));
      secrets.push_back(percent_decoded(secrets.back()));
    }
  }
  std::ranges::sort(secrets, std::greater(), &std::string::size);
  for (const std::string& secret : secrets) {
    if (secret.size() < shortest) break;
    for (std::size_t at = 0; (at = text.find(secret, at)) != std::string::npos; ++at) {
      text.replace(at, secret.size(), "***");
    }
  }
  text.resize(std::min(text.size(), longest_text));
  while (text.ends_with('.')) text.pop_back();
  return text;
}

bool is_from_other_origin(const Request& sent, const Reply& reply) {
  return WebUrl(reply.url).origin() != WebUrl(sent.url).origin();
}

std::string describe_status(const Request& sent, const Reply& reply, const ServerError& error) {
  const auto& phrases = made_once([] {
    return std::map<long, std::string_view>{{400, "bad request"},
                                            {401, "unauthorized"},
                                            {403, "forbidden"},
                                            {404, "not found"},
                                            {407, "the proxy needs a login"},
                                            {429, "too many requests"},
                                            {500, "server error"},
                                            {502, "bad gateway"},
                                            {503, "unavailable"},
                                            {504, "gateway timeout"}};
  });
  std::string said = error.code;
  if (!error.message.empty()) said += (said.empty() ? "" : ": ") + error.message;
  if (said.empty() && phrases.contains(reply.status)) said = phrases.at(reply.status);
  return fmt::format("status {}{}{}", reply.status,
                     is_from_other_origin(sent, reply) ? " from " + WebUrl(reply.url).origin() : "",
                     said.empty() ? "" : fmt::format(" ({})", without_secrets(said, sent, reply)));
}

struct FailureDetails {
  std::string cause;
  std::string fix;
  int code = EREMOTEIO;
  ErrorCause error_cause = ErrorCause::system;
  ErrorKind kind = ErrorKind::storage;
};

FailureDetails details_of_status(const Target& target, const Request& sent, const Reply& reply) {
  const ServerError error = server_error_of(reply);
  FailureDetails details{describe_status(sent, reply, error),
                         target.fix_for(sent, reply.status, error)};
  if (reply.status == 404 || reply.status == 410) {
    details.code = ENOENT;
    details.kind = ErrorKind::not_found;
  } else if (reply.status == 401 || reply.status == 403) {
    details.code = EACCES;
    details.error_cause = ErrorCause::denied;
    // Credentials go only to the first origin, so they are not what a later one refuses.
    if (is_from_other_origin(sent, reply)) {
      details.fix =
          "the request was redirected there; check that no proxy or firewall blocks that host";
    }
  }
  return details;
}

FailureDetails details_of_fault(const Reply& reply) {
  switch (reply.fault) {
    case Fault::untrusted:
      return {"the server's certificate is not trusted: " + reply.cause,
              "check the host's name, or name the file of its authority in CURL_CA_BUNDLE "
              "(AWS_CA_BUNDLE for S3)",
              EPROTO, ErrorCause::protocol};
    case Fault::unreachable:
      return {reply.cause, "check the address, the network and the proxy variables", EHOSTUNREACH};
    case Fault::unusable:
      return {reply.cause, "check the URL, the token and the proxy variables", EPROTO,
              ErrorCause::protocol};
    default:
      return {reply.cause, "", reply.fault == Fault::stalled ? ETIMEDOUT : ECONNRESET};
  }
}

bool has_error_status(const Reply& reply) { return reply.status >= 300; }

}  // namespace

ServerError server_error_of(const Reply& reply) {
  ServerError error{reply.header("x-error-code"), reply.header("x-error-message")};
  pugi::xml_document xml;
  const std::string_view text = trim(reply.text);
  if (text.starts_with('<')) xml.load_buffer(text.data(), text.size());
  if (const pugi::xml_node root = xml.child("Error")) {
    error = {root.child_value("Code"), root.child_value("Message"), root.child_value("Region")};
  }
  if (error.region.empty() && has_error_status(reply) && reply.status <= 400) {
    error.region = reply.header("x-amz-bucket-region");
  }
  return error;
}

bool is_transient_code(std::string_view code) {
  return code == "InternalError" || code == "SlowDown" || code == "ServiceUnavailable" ||
         code == "RequestTimeout";
}

std::optional<std::string> transient_cause(const Reply& reply, const ServerError& error) {
  const long status = reply.status;
  if (has_error_status(reply)) {
    const bool is_permanent = status == 501 || status == 505 || status == 507;
    const bool is_transient = status == 408 || status == 429 || (status >= 500 && !is_permanent) ||
                              is_transient_code(error.code);
    return is_transient ? std::optional(fmt::format("http_{}", status)) : std::nullopt;
  }
  if (reply.fault == Fault::unreachable) return "unreachable";
  if (reply.fault == Fault::stalled) return "stalled";
  if (reply.fault != Fault::broken) return std::nullopt;
  return reply.is_success() ? "short_body" : "connection_lost";
}

// The header lists quotas such as `"api";r=0;t=55`: r requests remain for the next t seconds.
std::optional<unsigned> rate_limit_reset(const Reply& reply) {
  const std::string header = reply.status == 429 ? reply.header("ratelimit") : "";
  std::optional<unsigned> latest;
  for (const std::string_view quota : split(header, ',')) {
    std::map<std::string_view, std::optional<unsigned>> numbers;
    for (const std::string_view parameter : split(quota, ';')) {
      const auto halves = split(parameter, '=');
      numbers[trim(halves.front())] = parse_number<unsigned>(trim(halves.back()));
    }
    if (numbers["r"].value_or(0) == 0) latest = std::max(latest, numbers["t"]);
  }
  return latest;
}

Error request_failure(const Target& target, std::string_view action, const Request& sent,
                      const Reply& reply, const Backoff* tries) {
  auto [cause, fix, code, error_cause, kind] =
      has_error_status(reply) ? details_of_status(target, sent, reply) : details_of_fault(reply);
  if (const auto reset = rate_limit_reset(reply)) {
    cause += fmt::format(", and the rate limit resets in {} s", *reset);
    if (fix.empty()) fix = "try again later";
  } else if (tries != nullptr) {
    cause += fmt::format(", after {} tries in {:.1f} s", tries->failures(), tries->seconds());
    if (fix.empty()) fix = "try again later, or raise the option 'retry_seconds'";
  }
  return {kind,
          fmt::format("{}: cannot {}: {}{}{}", target.name(), action, cause,
                      fix.empty() ? "" : "; ", fix),
          error_cause, code};
}

Error protocol_failure(std::string_view name, std::string_view action, std::string_view cause) {
  return {ErrorKind::storage, fmt::format("{}: cannot {}: {}", name, action, cause),
          ErrorCause::protocol};
}

}  // namespace headrace::storage::http
