// S3Backend's listing: ListObjectsV2, page by page.
#include <algorithm>
#include <ctime>
#include <set>

#include "storage/http/failures.hpp"
#include "storage/http/validator.hpp"
#include "storage/s3/s3.hpp"
#include "storage/s3/xml.hpp"
#include "util/error.hpp"

namespace headrace::storage::s3 {
namespace {

// A date that cannot be read gives the age 0, so that no sweep takes the object for old.
// LastModified is in ISO 8601, which libcurl does not parse.
double age_of(const pugi::xml_node& object, const http::Reply& reply) {
  const auto now = http::parse_http_date(reply.header("date"));
  std::tm then{};
  const bool has_date =
      ::strptime(object.child_value("LastModified"), "%Y-%m-%dT%T", &then) != nullptr;
  return now && has_date ? std::difftime(*now, ::timegm(&then)) : 0;
}

void add_page(std::vector<ListEntry>& all, const pugi::xml_node& page, const http::Reply& reply,
              std::string_view prefix) {
  const bool is_encoded = std::string_view(page.child_value("EncodingType")) == "url";
  const auto name_in = [&](std::string key) {
    if (is_encoded) {
      std::ranges::replace(key, '+', ' ');
      key = percent_decoded(key);
    }
    return key.starts_with(prefix) ? key.substr(prefix.size()) : "";
  };
  for (const pugi::xml_node& object : page.children("Contents")) {
    std::string name = name_in(object.child_value("Key"));
    // Consoles make an empty object for each folder.
    if (!name.empty() && !name.ends_with('/'))
      all.push_back({std::move(name), age_of(object, reply)});
  }
  for (const pugi::xml_node& folder : page.children("CommonPrefixes")) {
    const std::string name = name_in(folder.child_value("Prefix"));
    if (name.size() > 1) all.push_back({name.substr(0, name.size() - 1)});
  }
}

}  // namespace

std::optional<std::vector<ListEntry>> S3Backend::try_list(const Location& folder, ListDepth depth) {
  std::string prefix = folder.url().path;
  prefix.erase(0, 1);
  if (!prefix.empty() && !prefix.ends_with('/')) prefix += '/';
  const http::RetryingClient bucket = client_for(folder, "/");
  const std::string query =
      fmt::format("{}encoding-type=url&list-type=2&prefix={}",
                  depth == ListDepth::children ? "delimiter=%2F&" : "", percent_encoded(prefix));
  std::vector<ListEntry> all;
  std::set<std::string> continuations{""};
  for (std::string from;;) {
    const http::Reply reply = bucket.perform({.action = "list", .query = from + query});
    const XmlReply page(reply.text, "ListBucketResult", bucket.name(), "list");
    add_page(all, page.root(), reply, prefix);
    if (page["IsTruncated"] != "true") break;
    const std::string token = page["NextContinuationToken"];
    if (!continuations.insert(token).second)
      throw http::protocol_failure(bucket.name(), "list", "the server's pages do not advance");
    from = fmt::format("continuation-token={}&", percent_encoded(token));
  }
  std::ranges::sort(all, {}, &ListEntry::name);
  return all;
}

}  // namespace headrace::storage::s3
