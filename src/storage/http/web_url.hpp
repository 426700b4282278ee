#pragma once

#include <string>
#include <string_view>

namespace headrace::storage::http {

/// The components of an HTTP URL, as libcurl parses it, and so as a request will use it. Nothing is
/// decoded, and the fragment is dropped. Parsing does not initialise libcurl.
struct WebUrl {
  /// If the text does not parse, every member is empty.
  explicit WebUrl(std::string_view text);

  bool is_http() const { return scheme == "http" || scheme == "https"; }
  /// Such as "https://host:8443".
  std::string origin() const;

  std::string scheme;  ///< In lower case.
  std::string user;    ///< With its password.
  std::string host;    ///< With its port.
  std::string path;    ///< Empty, or starts with a slash.
  std::string query;
};

}  // namespace headrace::storage::http
