// Locations, which are paths or URLs. Nothing here touches a file or the network.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace headrace {

/// Views into "scheme://user@host/path?query". Only HTTP has a query: a key may hold any character.
struct Url {
  explicit Url(std::string_view text);

  std::string scheme;  ///< In lower case.
  std::string_view user;
  std::string_view host;  ///< With its port.
  std::string_view path;  ///< Empty, or from its first slash.
  std::string_view query;

  bool is_http() const { return scheme == "http" || scheme == "https"; }
};

bool is_url(const std::filesystem::path& location);
/// Throws unless it can name a file, or is a URL of a kind that Headrace reads.
void check_location(const std::filesystem::path& location);
/// Throws for a URL that is not S3's.
void check_writable(const std::filesystem::path& location);

/// As messages name it: with no user, password or query, which may be secrets.
std::string shown(const std::filesystem::path& location);
/// Such as "https://host:8443" or "s3://bucket".
std::string origin_of(std::string_view url);

/// These keep a query, as one signature may serve a whole folder.
std::filesystem::path inside(const std::filesystem::path& folder, std::string_view name);
std::filesystem::path parent_of(const std::filesystem::path& location);
/// Empty after a slash, and for a host or a bucket alone.
std::string file_name_of(const std::filesystem::path& location);

/// Spares letters, digits, "-._~" and `kept`.
std::string percent_encoded(std::string_view text, std::string_view kept = "");
std::string percent_decoded(std::string_view text);

}  // namespace headrace
