#include "credentials.hpp"

#include <algorithm>
#include <atomic>

#include "fail.hpp"
#include "headrace/detail/credentials.hpp"
#include "system.hpp"
#include "text.hpp"
#include "threads.hpp"

namespace headrace {
namespace {

using namespace std::chrono_literals;

constexpr auto renewal_interval = 60s;
// For which the requests that waited for a fetch may use its result, whatever that was.
constexpr auto grace = 250ms;

std::atomic<detail::CredentialChain> lent_chain = nullptr;

Credentials checked(Credentials credentials, std::string_view origin) {
  for (std::string* part :
       {&credentials.access_key_id, &credentials.secret_access_key, &credentials.session_token}) {
    *part = std::string(trim(*part));
    if (printable(*part) == *part) continue;
    fail(ErrorKind::argument, "the credentials from {} hold a control character", origin);
  }
  if (credentials.access_key_id.empty() != credentials.secret_access_key.empty()) {
    fail(ErrorKind::argument, "the credentials from {} need both an access key's id and its secret",
         origin);
  }
  return credentials;
}

Credentials of_profile(const AwsProfile& profile) {
  const std::string origin = "the AWS profile " + quote(profile.name);
  profile.check_exists();
  for (const char* key : {"role_arn", "sso_session", "sso_start_url", "credential_process"}) {
    if (profile[key].empty() ||
        (!profile["aws_access_key_id"].empty() && profile["role_arn"].empty()))
      continue;
    fail(ErrorKind::argument,
         "{} uses {}, which only Python with botocore follows; or set the variables that 'aws "
         "configure export-credentials --format env' prints",
         origin, key);
  }
  return checked({profile["aws_access_key_id"], profile["aws_secret_access_key"],
                  profile["aws_session_token"]},
                 origin);
}

Credentials of_chain() {
  const detail::CredentialChain chain = lent_chain;
  try {
    if (const auto found = chain != nullptr ? chain() : std::nullopt)
      return checked(*found, "botocore");
  } catch (const Error& error) {
    // The front end is exiting, and a last save may still do without it.
    if (error.system_error() != ECANCELED || AwsProfile::read()["aws_access_key_id"].empty()) throw;
  }
  return of_profile(AwsProfile::read());
}

}  // namespace

void detail::set_credential_chain(CredentialChain chain) { lent_chain = chain; }

std::shared_ptr<CredentialSource> CredentialSource::find(const Settings& settings,
                                                         const AwsProfile& profile) {
  if (settings.credentials) {
    return std::make_shared<CredentialSource>(
        [callback = settings.credentials] { return checked(callback(), "the callback"); });
  }
  const Credentials given =
      checked({variable({"AWS_ACCESS_KEY_ID"}), variable({"AWS_SECRET_ACCESS_KEY"}),
               variable({"AWS_SESSION_TOKEN"})},
              "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
  if (!given.access_key_id.empty()) return std::make_shared<CredentialSource>(given);
  profile.check_exists();
  return std::make_shared<CredentialSource>(of_chain);
}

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
  throw Error(state.failure->kind(), state.failure->what(), state.failure->system_error());
}

void CredentialSource::fetch() {
  std::optional<Credentials> fresh;
  std::optional<Error> failure;
  try {
    fresh = fetch_();
  } catch (const Error& error) {
    failure.emplace(error.kind(), error.what(), error.system_error());
  } catch (const std::exception& error) {
    failure.emplace(ErrorKind::storage,
                    fmt::format("the credentials cannot be had: {}", error.what()), EACCES);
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
  state.renew_at = now + std::clamp<Clock::duration>(life / 2, grace, renewal_interval);
  state.usable_until = now + std::max<Clock::duration>(life, grace);
  state.known = std::move(fresh);
}

bool CredentialSource::discard(const Authority& refused) {
  if (fixed_ || (refused.key_id.empty() && refused.token.empty())) return false;
  State& state = state_.get();
  const std::lock_guard lock(state.mutex);
  if (state.known && state.known->access_key_id == refused.key_id &&
      state.known->session_token == refused.token) {
    state.known.reset();
    state.renew_at = Clock::now();
  }
  return true;
}

}  // namespace headrace
