// Location: where a file or a folder is, as a local path or as a parsed URL.
//
// The public API takes both as std::filesystem::path. Each entry point calls Location::parse once,
// and the code behind it passes Locations.
#pragma once

#include <compare>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "storage/scheme.hpp"

namespace headrace::storage {

/// The components of "scheme://user@host/path?query".
struct Url {
  const Scheme* scheme = nullptr;
  std::string user;   ///< With its password. Only a web URL has one.
  std::string host;   ///< With its port. In an object store, the bucket.
  std::string path;   ///< Empty, or starts with a slash. Percent escapes are not decoded.
  std::string query;  ///< Only a web URL has one, since an object's key may contain '?'.
};

/// An immutable value. The default is the empty local path.
class Location {
 public:
  Location() = default;

  /// Parses text that a user gave, and expands a leading "~" in a path. Throws ErrorKind::argument
  /// for empty text, a NUL, an unknown scheme or a malformed URL.
  static Location parse(const std::filesystem::path& text);
  /// Like `parse`, but leaves "~" alone and accepts empty text. It is the inverse of `text()`.
  static Location from_text(const std::filesystem::path& text);
  /// The local file or folder with exactly this path. Nothing is checked.
  static Location local(std::filesystem::path path);

  /// Whether unparsed text starts with "NAME://".
  static bool is_url(std::string_view text);
  /// Like `redacted()`, for text that may not parse.
  static std::string redact(std::string_view text);

  /// Whether this is a path in the node's file system. Test it only for what a drive alone has,
  /// such as links and permissions. For the rest, ask `traits()` or the Backend.
  bool is_local() const { return url_ == nullptr; }
  bool is_remote() const { return traits().is_remote; }
  const BackendTraits& traits() const;
  /// Throws ErrorKind::argument unless the location's backend is writable. For a local path, see
  /// `check_mount_writable`.
  void check_writable() const;

  /// Throws ErrorKind::argument unless `is_local()`.
  const std::filesystem::path& path() const;
  /// Precondition: not `is_local()`.
  const Url& url() const { return url_->components; }
  /// The whole path or URL, which may contain secrets. Messages use `redacted()`.
  const std::string& text() const { return url_ ? url_->text : path_.native(); }
  bool empty() const { return text().empty(); }
  /// The text without a user, a password or a query.
  std::string redacted() const;
  /// Such as "https://host:8443" or "s3://bucket". Empty for a local path.
  std::string origin() const;

  /// The location of `name`, which may contain slashes, in this folder. This and `parent` keep a
  /// URL's query, since one signature may cover a whole folder.
  Location operator/(std::string_view name) const;
  Location parent() const;
  /// The last component, decoded. Empty after a trailing slash, and for a bare host or bucket.
  std::string name() const;
  /// Whether the text alone shows that this is a folder: it ends in a slash, is a bare host or
  /// bucket, or is a path that ends in "." or "..". In an object's key, dots are ordinary.
  bool names_folder() const;
  /// Without a trailing slash, and independent of the working directory. Throws if `empty()`.
  Location absolute() const;
  /// With links and dots resolved, as far as the path exists. A URL is returned unchanged.
  Location canonical() const;

  /// Paths sort as std::filesystem::path does, and before URLs, which sort by their text.
  std::strong_ordering operator<=>(const Location& other) const;
  bool operator==(const Location& other) const { return std::is_eq(*this <=> other); }

 private:
  struct ParsedUrl {
    Url components;
    std::string text;
  };

  static Location of(Url url);
  Location with_url_path(std::string_view path) const;

  std::filesystem::path path_;
  std::shared_ptr<const ParsedUrl> url_;  // null for a local path
};

/// Escapes every byte but letters, digits, "-._~" and those in `kept`.
std::string percent_encoded(std::string_view text, std::string_view kept = "");
std::string percent_decoded(std::string_view text);

}  // namespace headrace::storage
