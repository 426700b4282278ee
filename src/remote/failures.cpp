#include "failures.hpp"

#include <algorithm>
#include <cerrno>
#include <map>
#include <pugixml.hpp>

#include "fail.hpp"
#include "text.hpp"
#include "url.hpp"

namespace headrace {
namespace {

// A server may quote the request.
std::string without_secrets(std::string text, const Request& sent, const Reply& reply) {
  constexpr std::size_t shortest = 6;
  constexpr std::size_t longest_text = 300;
  std::vector<std::string> secrets{sent.authority.token, sent.authority.secret,
                                   sent.authority.key_id};
  for (const Url& url : {Url(sent.url), Url(reply.url)}) {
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

std::string describe_status(const Request& sent, const Reply& reply, const Complaint& complaint) {
  static const std::map<long, std::string_view> phrases{{400, "bad request"},
                                                        {401, "unauthorized"},
                                                        {403, "forbidden"},
                                                        {404, "not found"},
                                                        {407, "the proxy needs a login"},
                                                        {429, "too many requests"},
                                                        {500, "server error"},
                                                        {502, "bad gateway"},
                                                        {503, "unavailable"},
                                                        {504, "gateway timeout"}};
  std::string said = complaint.code;
  if (!complaint.message.empty()) said += (said.empty() ? "" : ": ") + complaint.message;
  if (said.empty() && phrases.contains(reply.status)) said = phrases.at(reply.status);
  const bool was_sent_on = origin_of(reply.url) != origin_of(sent.url);
  return fmt::format("status {}{}{}", reply.status,
                     was_sent_on ? " from " + origin_of(reply.url) : "",
                     said.empty() ? "" : fmt::format(" ({})", without_secrets(said, sent, reply)));
}

int errno_of(long status) {
  if (status == 404 || status == 410) return ENOENT;
  return status == 401 || status == 403 ? EACCES : EREMOTEIO;
}

struct Account {
  std::string cause;
  std::string fix;
  int code = EREMOTEIO;
};

Account account_of_fault(const Reply& reply) {
  switch (reply.fault) {
    case Fault::untrusted:
      return {"the server's certificate is not trusted: " + reply.cause,
              "check the host's name, or name the file of its authority in CURL_CA_BUNDLE "
              "(AWS_CA_BUNDLE for S3)",
              EPROTO};
    case Fault::unreachable:
      return {reply.cause, "check the address, the network and the proxy variables", EHOSTUNREACH};
    case Fault::outdated:
      return {reply.cause, "upgrade it, or use a presigned URL", ENOTSUP};
    case Fault::unusable:
      return {reply.cause, "check the URL, the token and the proxy variables", EPROTO};
    default:
      return {reply.cause, "", reply.fault == Fault::stalled ? ETIMEDOUT : ECONNRESET};
  }
}

bool is_refusal(const Reply& reply) { return reply.status >= 300; }

}  // namespace

Complaint complaint_of(const Reply& reply) {
  Complaint complaint{reply.header("x-error-code"), reply.header("x-error-message")};
  pugi::xml_document xml;
  const std::string_view text = trim(reply.text);
  if (text.starts_with('<')) xml.load_buffer(text.data(), text.size());
  if (const pugi::xml_node error = xml.child("Error")) {
    complaint = {error.child_value("Code"), error.child_value("Message"),
                 error.child_value("Region")};
  }
  if (complaint.region.empty() && (is_refusal(reply) && reply.status <= 400)) {
    complaint.region = reply.header("x-amz-bucket-region");
  }
  return complaint;
}

bool is_passing(std::string_view code) {
  return code == "InternalError" || code == "SlowDown" || code == "ServiceUnavailable" ||
         code == "RequestTimeout";
}

std::optional<std::string> passing_cause(const Reply& reply, const Complaint& complaint) {
  const long status = reply.status;
  if (is_refusal(reply)) {
    const bool is_lasting = status == 501 || status == 505 || status == 507;
    const bool passes = status == 408 || status == 429 || (status >= 500 && !is_lasting) ||
                        is_passing(complaint.code);
    return passes ? std::optional(fmt::format("http_{}", status)) : std::nullopt;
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

Error failure_of(const Target& target, std::string_view action, const Request& sent,
                 const Reply& reply, const Backoff* tries) {
  const Complaint complaint = complaint_of(reply);
  auto [cause, fix, code] =
      is_refusal(reply)
          ? Account{describe_status(sent, reply, complaint),
                    target.fix_for(sent, reply.status, complaint), errno_of(reply.status)}
          : account_of_fault(reply);
  // A login goes to the first origin only, so it is not what a later one refuses.
  if (code == EACCES && origin_of(reply.url) != origin_of(sent.url))
    fix = "the request was redirected there; check that no proxy or firewall blocks that host";
  if (const auto reset = rate_limit_reset(reply)) {
    cause += fmt::format(", and the rate limit resets in {} s", *reset);
    if (fix.empty()) fix = "try again later";
  } else if (tries != nullptr) {
    cause += fmt::format(", after {} tries in {:.1f} s", tries->failures(), tries->seconds());
    if (fix.empty()) fix = "try again later, or raise the option 'retry_seconds'";
  }
  return {code == ENOENT ? ErrorKind::not_found : ErrorKind::storage,
          fmt::format("{}: cannot {}: {}{}{}", target.name(), action, cause,
                      fix.empty() ? "" : "; ", fix),
          code};
}

Error protocol_failure(std::string_view name, std::string_view action, std::string_view cause) {
  return {ErrorKind::storage, fmt::format("{}: cannot {}: {}", name, action, cause), EPROTO};
}

Error cancellation() { return {ErrorKind::storage, "the request was cancelled", ECANCELED}; }

}  // namespace headrace
