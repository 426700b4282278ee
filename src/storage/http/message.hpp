// One HTTP request and its reply, as plain values.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "util/extent.hpp"

namespace headrace::storage::http {

struct Request;

/// How a request identifies its sender. It is sent only to the request's first origin.
struct Authentication {
  enum class Kind : std::uint8_t {
    none,
    bearer,         ///< Uses `token`.
    aws_signature,  ///< Signature version 4. `token` may be empty.
  };

  Kind kind = Kind::none;
  std::string token;
  std::string region;
  std::string key_id;
  std::vector<std::string> secrets;  ///< Further texts that no message may quote.
  /// If set, it gives further headers as the request is sent, such as a signature. It may throw.
  std::function<std::vector<std::string>(const Request&)> headers_for;
};

/// The certificate authorities to trust. If `file` and `folder` are empty, they are the system's.
struct TrustStore {
  std::string file;
  std::string folder;
  /// libcurl parses the bundle in `file` again for each connection, unless it is given no folder.
  /// So the folder, also the system's, is searched only for a server that needs it.
  bool searches_folder = false;

  bool has_folder() const { return !folder.empty() || file.empty(); }
};

struct Request {
  std::string method = "GET";
  std::string url;
  std::vector<std::string> headers;
  std::optional<Extent> range;
  std::span<const std::byte> body;
  Authentication auth;
  TrustStore trust;
  double stall_seconds = 0;  ///< The request fails after this long with no byte sent or received.
};

/// Why a reply is incomplete.
enum class Fault : std::uint8_t {
  none,
  cancelled,
  declined,     ///< The receiver wanted no more of the body.
  unreachable,  ///< The name lookup or the connection failed.
  stalled,      ///< See Request::stall_seconds.
  broken,       ///< The connection was reset, or the body was cut short.
  untrusted,    ///< The server's certificate is not trusted.
  unusable,     ///< The URL, the proxy or the protocol is wrong, and no retry would help.
};

struct Reply {
  Fault fault = Fault::none;
  std::string cause;  ///< Describes the fault. It quotes nothing of a URL but the host.
  long status = 0;
  std::map<std::string, std::string, std::less<>> headers;  ///< The names are in lower case.
  std::string url;                                          ///< The URL that was requested.
  std::string redirect;                                     ///< The absolute URL of a redirect.
  std::string text;                                         ///< The body, unless it had a sink.

  bool is_success() const { return status >= 200 && status < 300; }
  /// The header's value, or empty if there is none.
  std::string header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

/// A request and the receiver of its reply. One thread at a time calls it, and no method may throw.
class HttpCall {
 public:
  virtual ~HttpCall() = default;
  virtual const Request& request() const = 0;
  virtual bool is_cancelled() const = 0;
  /// Receives the next bytes of the body, and returns whether it wants more.
  virtual bool on_body(Reply& reply, std::span<const std::byte> bytes) = 0;
  virtual void on_end(Reply reply) = 0;
};

}  // namespace headrace::storage::http
