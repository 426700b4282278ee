#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>

#include "message.hpp"

namespace headrace {

/// What a server says is wrong.
struct Complaint {
  std::string code;
  std::string message;
  std::string region;  ///< The right one, where S3 names it.
};

/// Where the requests for one location go, and as whom. By itself it is a plain HTTP URL.
/// Thread-safe.
class Target {
 public:
  /// `name` is the location, as messages show it.
  Target(std::string name, std::string url);
  virtual ~Target() = default;

  const std::string& name() const { return name_; }
  /// The same for all locations of one host, bucket or hub.
  std::uint64_t server() const { return server_; }
  /// Tells this object from all others, however its URL was signed. It may still hold a secret.
  virtual std::string identity() const;
  /// Whether its name alone fixes its bytes.
  virtual bool is_immutable() const { return false; }

  /// A request with its URL, authority and trust. Unset while credentials are being fetched.
  virtual std::optional<Request> address(std::string_view query);
  /// These two learn from a refusal, and say whether another try may fare better.
  virtual bool relocate(const Request& /*sent*/, const Complaint& /*complaint*/) { return false; }
  virtual bool renew(const Request& /*sent*/, long /*status*/) { return false; }
  virtual std::string fix_for(const Request& sent, long status, const Complaint& complaint) const;

  /// Where redirects last led, so that later reads go straight there; or empty.
  std::string shortcut() const;
  void set_shortcut(std::string url);

  /// Whether a certificate has failed against the bundle alone. See Trust::searches_folder.
  std::atomic<bool> needs_certificate_folder = false;

 protected:
  const std::string url_;
  Trust trust_;

 private:
  const std::string name_;
  const std::uint64_t server_;
  mutable std::mutex mutex_;
  std::string shortcut_;
};

/// An endpoint as a user gave it, with no trailing slash. An error names `origin`.
std::string checked_endpoint(std::string_view text, std::string_view origin);

}  // namespace headrace
