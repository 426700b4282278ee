// Target: what differs between HTTP-based backends, which is addressing, authentication and advice.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "storage/http/message.hpp"
#include "storage/location.hpp"

namespace headrace::storage::http {

/// The error that a server's reply describes.
struct ServerError {
  std::string code;
  std::string message;
  std::string region;  ///< The bucket's real region, if S3 names it.
};

/// Makes the requests for one location. The base class serves a plain HTTP URL. Thread-safe.
class Target {
 public:
  /// `url` is the HTTP URL at which the server has the location.
  Target(const Location& location, std::string url);
  virtual ~Target() = default;

  /// The redacted location.
  const std::string& name() const { return name_; }
  /// Location::origin of the location.
  const std::string& origin() const { return origin_; }
  /// A number that all locations of one host, bucket or hub share.
  std::uint64_t server() const { return server_; }
  /// See RemoteStore::CacheKey.
  virtual std::string identity() const;
  /// Whether the location alone fixes the object's bytes, as one that names a commit does.
  virtual bool is_immutable() const { return false; }

  /// A request with its URL, authentication and trust. Unset while credentials are being fetched.
  virtual std::optional<Request> make_request(std::string_view method, std::string_view query);
  /// Learns from an error how the request must be addressed. Returns whether to try again.
  virtual bool relocate(const Request& /*sent*/, const ServerError& /*error*/) { return false; }
  /// Discards credentials that this status refuses. Returns whether to try again.
  virtual bool renew(const Request& /*sent*/, long /*status*/) { return false; }
  /// What an error message advises the user to do. May be empty.
  virtual std::string fix_for(const Request& sent, long status, const ServerError& error) const;

  /// Where redirects last led, so that later reads go straight there. May be empty.
  std::string cached_redirect() const;
  void set_cached_redirect(std::string url);

  /// Whether a certificate has failed against the bundle alone. See TrustStore::searches_folder.
  std::atomic<bool> needs_certificate_folder = false;

 protected:
  const std::string url_;
  TrustStore trust_;

 private:
  const std::string name_;
  const std::string origin_;
  const std::uint64_t server_;
  mutable std::mutex mutex_;  // guards cached_redirect_
  std::string cached_redirect_;
};

/// The certificate authorities that the usual environment variables name.
TrustStore trusted_authorities();

/// Validates an endpoint URL that a user gave, and removes trailing slashes. An error calls it
/// `setting`.
std::string checked_endpoint(std::string_view text, std::string_view setting);

}  // namespace headrace::storage::http
