// The table of URL schemes.
//
// To add an object store, make a folder in storage/ that implements Backend and defines a Scheme,
// and add that Scheme to the table in scheme.cpp. No other code names a scheme.
// A read-only backend overrides `open`, and `try_list` if it has folders. A writable backend also
// needs `try_list` with ListEntry::age, `remove`, `begin_commit`, and a store for `write_once`.
// Its stores implement RemoteStore. Over HTTP, subclass http::Target and use http::HttpStore.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace headrace::storage {

class Backend;
namespace http {
class Network;
}

/// What a backend can do. Code outside storage/ asks these, and never for a scheme's name.
struct BackendTraits {
  bool is_remote = false;      ///< Each call waits for a server, so calls gain from overlapping.
  bool is_writable = false;    ///< It can create, remove and commit files.
  bool lists_folders = false;  ///< Its servers can list folders, unlike a plain web server.
};

enum class UrlSyntax : std::uint8_t {
  web,  ///< An HTTP URL, with a user, a port, percent escapes and a query.
  key,  ///< "scheme://bucket/key", where every character of the key stands for itself.
  /// Like `key`, but the first component may end in "@revision".
  revisioned_key,
};

/// What an engine gives to each of its backends.
struct BackendContext {
  std::shared_ptr<http::Network> network;  ///< The settings, and the HTTP client.
  std::shared_ptr<Backend> local;          ///< For local files.
};

struct Scheme {
  std::string_view name;  ///< In lower case, without "://".
  UrlSyntax syntax = UrlSyntax::key;
  BackendTraits traits;
  /// What to set instead of a port, a user or a password in the URL. It completes an error message.
  std::string_view configured_by;
  /// Makes one engine's backend. It must not start threads or contact a server.
  std::shared_ptr<Backend> (*make_backend)(const BackendContext& context) = nullptr;
};

/// The table, in the order in which error messages list it.
const std::vector<const Scheme*>& schemes();

/// Adds a scheme from outside the library, as a test does. Only engines made afterwards serve it.
/// No other thread may be using Headrace meanwhile, and `scheme` must never be destroyed.
void register_scheme(const Scheme& scheme);

}  // namespace headrace::storage
