// What the backends share for finding credentials and keeping them fresh.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "headrace/error.hpp"
#include "headrace/options.hpp"
#include "storage/http/message.hpp"
#include "util/clock.hpp"
#include "util/fork.hpp"

namespace headrace::storage::http {

/// A front end's own way to find credentials, such as Python's botocore. Unset if it finds none.
/// It runs on a thread of the engine's, as the option `credentials` does.
using CredentialProvider = std::optional<Credentials> (*)();

/// When credentials that have an expiration are fetched again. Others are fetched every minute.
enum class Renewal : std::uint8_t { within_a_minute, at_half_life };

/// Caches credentials, and fetches new ones before they expire. Thread-safe.
///
/// A fetch may take seconds, or wait for a lock that the job's own caller holds, such as Python's
/// GIL. So it runs on a thread of its own, and no method waits for it.
class CredentialSource : public std::enable_shared_from_this<CredentialSource> {
 public:
  using Fetch = std::function<Credentials()>;

  explicit CredentialSource(Fetch fetch, Renewal renewal = Renewal::within_a_minute)
      : fetch_(std::move(fetch)), renewal_(renewal) {}
  explicit CredentialSource(Credentials fixed) : fixed_(std::move(fixed)) {}

  /// Unset while the credentials are being fetched. Throws if the last fetch has just failed.
  std::optional<Credentials> current();
  /// Forgets credentials that a server refused. Returns whether a fetch may give others.
  bool discard(const Authentication& refused);

 private:
  struct State {
    std::mutex mutex;
    std::optional<Credentials> known;
    std::optional<Error> failure;
    Clock::time_point renew_at;
    Clock::time_point usable_until;
    bool is_fetching = false;
  };

  void fetch();

  const Fetch fetch_;
  const Renewal renewal_ = Renewal::within_a_minute;
  const std::optional<Credentials> fixed_;
  PerProcess<State> state_;
};

/// A section of an INI file, which is how AWS and the hub store credentials.
struct IniSection {
  std::string name;  ///< The text between the brackets.
  /// Keys are in lower case. A key that is indented under another is joined to it with a dot, as
  /// in "s3.endpoint_url".
  std::map<std::string, std::string> values;
};

/// The sections in the order of the text. Lines that cannot be parsed are skipped.
std::vector<IniSection> parse_ini(std::string text);

}  // namespace headrace::storage::http
