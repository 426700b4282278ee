#include "storage/http/credentials.hpp"

#include <algorithm>

#include "util/error.hpp"
#include "util/text.hpp"
#include "util/threads.hpp"

namespace headrace::storage::http {
namespace {

using namespace std::chrono_literals;

constexpr auto renewal_interval = 60s;
// For this long, requests that waited for a fetch use its result, even a failure or an expired key.
constexpr auto grace = 250ms;

}  // namespace

std::optional<Credentials> CredentialSource::current() {
  if (fixed_) return fixed_;
  State& state = state_.get();
  const std::lock_guard lock(state.mutex);
  const auto now = Clock::now();
  if (now >= state.renew_at && !state.is_fetching) {
    start_thread("headrace-login", {}, [self = shared_from_this()] { self->fetch(); }).detach();
    state.is_fetching = true;
  }
  if (state.known && now < state.usable_until) return state.known;
  if (state.is_fetching || !state.failure) return std::nullopt;
  throw with_message(*state.failure, state.failure->what());  // a copy that shares no text
}

void CredentialSource::fetch() {
  std::optional<Credentials> fresh;
  std::optional<Error> failure;
  try {
    fresh = fetch_();
  } catch (const Error& error) {
    failure = with_message(error, error.what());
  } catch (const std::exception& error) {
    failure.emplace(ErrorKind::storage,
                    fmt::format("the credentials cannot be had: {}", error.what()),
                    ErrorCause::denied);
  }
  State& state = state_.get();
  const std::lock_guard lock(state.mutex);
  state.is_fetching = false;
  state.failure = std::move(failure);
  const auto now = Clock::now();
  state.renew_at = now + grace;
  if (!fresh) return;
  Clock::duration life = 24h * 365;
  if (fresh->expiration)
    life = std::min(life, *fresh->expiration - std::chrono::system_clock::now());
  const bool waits_longer = renewal_ == Renewal::at_half_life && fresh->expiration;
  const Clock::duration wait = std::max<Clock::duration>(life / 2, grace);
  state.renew_at = now + (waits_longer ? wait : std::min<Clock::duration>(wait, renewal_interval));
  state.usable_until = now + std::max<Clock::duration>(life, grace);
  state.known = std::move(fresh);
}

bool CredentialSource::discard(const Authentication& refused) {
  if (fixed_ || refused.kind == Authentication::Kind::none) return false;
  State& state = state_.get();
  const std::lock_guard lock(state.mutex);
  if (state.known && state.known->access_key_id == refused.key_id &&
      state.known->session_token == refused.token) {
    state.known.reset();
    state.renew_at = Clock::now();
  }
  return true;
}

std::vector<IniSection> parse_ini(std::string text) {
  std::ranges::replace(text, '\r', '\n');
  std::vector<IniSection> sections;
  std::string parent;
  std::size_t parent_indent = 0;
  for (const std::string_view whole : split(text, '\n')) {
    const std::string_view line = trim(whole);
    if (line.starts_with('[')) {
      sections.push_back({std::string(trim(line.substr(1, line.find(']') - 1)))});
      parent.clear();
    }
    const std::size_t equals = line.find_first_of("=:");
    if (sections.empty() || equals == std::string_view::npos || line.find_first_of("[#;") == 0)
      continue;
    const std::string key = lower_case(trim(line.substr(0, equals)));
    std::string_view value = line.substr(equals + 1);
    value = trim(value.substr(0, std::min(value.find(" #"), value.find(" ;"))));
    const std::size_t indent = whole.find_first_not_of(" \t");
    if (indent <= parent_indent) parent.clear();
    sections.back().values[parent + key] = value;
    if (parent.empty() && value.empty()) {
      parent = key + '.';
      parent_indent = indent;
    }
  }
  return sections;
}

}  // namespace headrace::storage::http
