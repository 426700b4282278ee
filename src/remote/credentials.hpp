#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "aws_profile.hpp"
#include "clock.hpp"
#include "headrace/error.hpp"
#include "message.hpp"
#include "per_process.hpp"
#include "settings.hpp"

namespace headrace {

/// Keeps credentials fresh. Thread-safe.
///
/// Fetching them may take seconds, or wait for a lock that the job's own caller holds, as Python's
/// is. So it runs on a thread of its own, and nothing here waits for it.
class CredentialSource : public std::enable_shared_from_this<CredentialSource> {
 public:
  using Fetch = std::function<Credentials()>;

  /// Those of the engine's callback, else of AWS's variables, else of the front end's chain, else
  /// of the profile. With none of those they are empty, and requests go unsigned.
  static std::shared_ptr<CredentialSource> find(const Settings& settings,
                                                const AwsProfile& profile);

  explicit CredentialSource(Fetch fetch) : fetch_(std::move(fetch)) {}
  explicit CredentialSource(Credentials fixed) : fixed_(std::move(fixed)) {}

  /// Unset while they are being fetched. Throws if that has just failed.
  std::optional<Credentials> current();
  /// Says that a server refused these, and gives whether there may be others.
  bool discard(const Authority& refused);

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
  const std::optional<Credentials> fixed_;
  PerProcess<State> state_;
};

}  // namespace headrace
