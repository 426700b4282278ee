#pragma once

#include <functional>
#include <memory>

#include "arithmetic.hpp"
#include "network.hpp"
#include "target.hpp"
#include "waiting.hpp"

namespace headrace {

/// Something to have done by a server, however many requests that takes.
struct Errand {
  std::string action = "read";  ///< As in "cannot read".
  std::string method = "GET";
  std::string query;  ///< For S3: sorted and encoded, with '=' after every name.
  std::vector<std::string> headers;
  std::span<const std::byte> body;

  std::optional<Extent> range;
  /// Where set, it gets the range, and a retry asks only for the rest.
  std::span<std::byte> sink;
  /// Or this gets the body of a success, piece by piece, and may throw. A retry starts at 0 again.
  std::function<void(std::uint64_t offset, std::span<const std::byte>)> receive;
  /// Otherwise a body of up to this size becomes the reply's text.
  std::uint64_t most_text = 64 * MiB;
  /// Sees a reply that is no redirect before any of its body is kept, and may throw.
  std::function<void(const Request&, const Reply&)> check;

  long also_fine = 0;  ///< A status that is an answer, and no failure.
  /// The server may be silent for long, and then put a failure in the body of a success.
  bool answers_late = false;
};

/// Gets the failure, or else the last reply. Is called once, from any thread.
using Outcome = std::function<void(std::exception_ptr, Reply)>;

/// A location, and the way to it. Errands follow redirects, and are tried again after a failure
/// that may pass. Thread-safe.
class Link {
 public:
  Link(std::shared_ptr<Network> network, std::shared_ptr<Target> target)
      : network_(std::move(network)), target_(std::move(target)) {}

  Network& network() const { return *network_; }
  const Target& target() const { return *target_; }
  const std::string& name() const { return target_->name(); }
  /// As RemoteStore's. Two more than the requests cover the chunks that are being handed over.
  unsigned depth() const { return network_->client().pace_of(target_->server()).depth() + 2; }

  void start(Errand errand, IsAbandoned is_abandoned, Outcome done) const;
  /// Waits for it, ahead of those that were only started.
  Reply perform(Errand errand) const;

 private:
  std::shared_ptr<Network> network_;
  std::shared_ptr<Target> target_;
};

}  // namespace headrace
