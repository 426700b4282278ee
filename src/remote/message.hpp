// One HTTP request, and what came of it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "piece.hpp"

namespace headrace {

/// What shows who asks. It goes to one origin only.
struct Authority {
  std::string token;   ///< A bearer's, or else a session's for S3.
  std::string region;  ///< Set for AWS's signature, with the next two.
  std::string key_id;
  std::string secret;
};

/// The certificates to trust. Where both are empty, they are the system's.
struct Trust {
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
  Authority authority;
  Trust trust;
  double stall_seconds = 0;  ///< With no byte either way for so long, it fails.
};

/// Why a reply is not whole.
enum class Fault : std::uint8_t {
  none,
  abandoned,
  declined,     ///< Its receiver wanted no more of it.
  unreachable,  ///< The name or the connection failed.
  stalled,
  broken,     ///< It was reset or cut short.
  untrusted,  ///< The certificate.
  unusable,   ///< The URL, the proxy or the protocol, in a way that no retry mends.
  outdated,   ///< libcurl.
};

struct Reply {
  Fault fault = Fault::none;
  std::string cause;  ///< Of the fault. It holds no part of a URL but the host.
  long status = 0;
  std::map<std::string, std::string, std::less<>> headers;  ///< By names in lower case.
  std::string url;                                          ///< That gave it.
  std::string redirect;                                     ///< Where it points, in full.
  std::string text;                                         ///< A body that had no other place.
  std::uint64_t bytes = 0;                                  ///< Of both bodies.
  double seconds = 0;
  double latency = 0;  ///< From sending to the first byte.

  bool is_success() const { return status >= 200 && status < 300; }
  /// Empty where it has none.
  std::string header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

/// A request, and where its reply goes. One thread at a time calls it, and no call may throw.
class Call {
 public:
  virtual ~Call() = default;
  virtual const Request& request() const = 0;
  virtual bool is_abandoned() const = 0;
  /// Gets the next bytes of the body, and says whether it wants more.
  virtual bool take(Reply& reply, std::span<const std::byte> bytes) = 0;
  virtual void end(Reply reply) = 0;
};

}  // namespace headrace
