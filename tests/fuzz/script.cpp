#include "script.hpp"

#include "storage/http/backoff.hpp"
#include "storage/http/http_client.hpp"
#include "util/text.hpp"

namespace headrace {
namespace fuzz {
namespace {

Script* playing = nullptr;

std::string_view take_until(std::string_view& text, char end) {
  const std::string_view taken = text.substr(0, text.find(end));
  text.remove_prefix(std::min(text.size(), taken.size() + 1));
  return taken;
}

storage::http::Reply take_head(std::string_view& text) {
  const std::string_view first = take_until(text, '\n');
  storage::http::Reply reply{.status = parse_number<unsigned>(first.substr(0, 3)).value_or(0)};
  if (reply.status < 200) return {.fault = storage::http::Fault::broken, .cause = "no reply came"};
  if (first.ends_with('!')) reply.fault = storage::http::Fault::broken;
  for (std::string_view line; !(line = take_until(text, '\n')).empty();) {
    const std::string name = lower_case(take_until(line, ':'));
    reply.headers[name] = trim(line);
  }
  // libcurl gives this in full, or not at all.
  if (const std::string next = reply.header("location"); next.find("://") != std::string::npos)
    reply.redirect = next;
  return reply;
}

}  // namespace

Script::Script(std::string_view text, Expand expand) : rest_(text), expand_(std::move(expand)) {
  playing = this;
}

Script::~Script() { playing = nullptr; }

void Script::answer(storage::http::HttpCall& call) {
  constexpr std::size_t step = 20'000;
  std::string_view text = take_until(rest_, '\f');
  storage::http::Reply reply = take_head(text);
  if (reply.status != 0) {
    reply.url = call.request().url;
    const std::string body = expand_ ? expand_(reply, text) : std::string(text);
    for (std::size_t at = 0; at < body.size() && reply.fault != storage::http::Fault::declined;
         at += step) {
      if (!call.on_body(reply, std::as_bytes(std::span(std::string_view(body).substr(at, step)))))
        reply.fault = storage::http::Fault::declined;
    }
  }
  call.on_end(std::move(reply));
}

}  // namespace fuzz

namespace storage::http {

// NOLINTBEGIN(readability-*,performance-unnecessary-value-param)
HttpClient::~HttpClient() = default;
void HttpClient::start(std::uint64_t, std::shared_ptr<HttpCall> call, bool) {
  fuzz::playing->answer(*call);
}
void HttpClient::after(Clock::duration, std::function<void()> task) { task(); }
ConcurrencyLimit HttpClient::concurrency_limit_of(std::uint64_t) {
  return ConcurrencyLimit(connections_);
}

double Backoff::stall_seconds(bool, bool) const { return deadline_; }
std::optional<Clock::duration> Backoff::after(const Request&, const Reply&, bool) {
  return ++failures_ < 3 ? std::optional(Clock::duration()) : std::nullopt;
}
void Backoff::note_progress() { failures_ = stalls_ = rate_limit_waits_ = 0; }
// NOLINTEND(readability-*,performance-unnecessary-value-param)

}  // namespace storage::http

}  // namespace headrace
