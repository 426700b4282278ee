// RetryingClient: HTTP requests for one location, with redirects, retries and fresh credentials.
#pragma once

#include <functional>
#include <memory>

#include "storage/http/network.hpp"
#include "storage/http/target.hpp"
#include "util/arithmetic.hpp"
#include "util/cancel.hpp"

namespace headrace::storage::http {

/// One logical request, which may take several HTTP requests.
struct RequestSpec {
  std::string action = "read";  ///< For messages, as in "cannot read".
  std::string method = "GET";
  std::string query;  ///< For S3: sorted and encoded, with '=' after every name.
  std::vector<std::string> headers;
  std::span<const std::byte> body;

  std::optional<Extent> range;
  /// If set, it receives the range, and a retry asks only for the rest.
  std::span<std::byte> sink;
  /// Otherwise this, if set, receives a successful body piece by piece, and may throw. A retry
  /// starts again at offset 0.
  std::function<void(std::uint64_t offset, std::span<const std::byte>)> receive;
  /// For `receive`: a retry asks only for the rest of the range, as with a sink.
  bool resumes = false;
  /// Otherwise a body of up to this size becomes Reply::text.
  std::uint64_t max_text_size = 64 * MiB;
  /// Sees each reply before any of its body is kept, and may throw.
  std::function<void(const Request&, const Reply&)> check;

  long accepted_status = 0;  ///< An error status that is returned as a reply, and not thrown.
  /// The server may be silent for a long time, and then report an error in a successful body.
  bool answers_late = false;
};

/// Called once, from any thread, with the error or else with the last reply.
using ReplyCallback = std::function<void(std::exception_ptr, Reply)>;

/// Follows redirects, and retries after transient failures. Cheap to copy. Thread-safe.
class RetryingClient {
 public:
  RetryingClient(std::shared_ptr<Network> network, std::shared_ptr<Target> target)
      : network_(std::move(network)), target_(std::move(target)) {}

  Network& network() const { return *network_; }
  const Target& target() const { return *target_; }
  const std::string& name() const { return target_->name(); }
  /// For RemoteStore::depth. Two chunks more than requests cover those that are being handed over.
  unsigned depth() const {
    return network_->client().concurrency_limit_of(target_->server()).depth() + 2;
  }

  void start(RequestSpec spec, CancelToken cancel, ReplyCallback done) const;
  /// Waits for the reply. The request goes ahead of those that were queued by `start`.
  Reply perform(RequestSpec spec) const;

 private:
  std::shared_ptr<Network> network_;
  std::shared_ptr<Target> target_;
};

}  // namespace headrace::storage::http
