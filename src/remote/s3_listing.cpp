// ListObjectsV2, page by page.
#include <algorithm>
#include <ctime>
#include <set>

#include "fail.hpp"
#include "failures.hpp"
#include "s3.hpp"
#include "url.hpp"
#include "validator.hpp"
#include "xml.hpp"

namespace headrace {
namespace {

// A date that cannot be read counts as now, so that nothing is taken for old.
double age_of(const pugi::xml_node& object, const Reply& reply) {
  const auto now = parse_http_date(reply.header("date"));
  std::tm then{};
  const bool has_date =
      ::strptime(object.child_value("LastModified"), "%Y-%m-%dT%T", &then) != nullptr;
  return now && has_date ? std::difftime(*now, ::timegm(&then)) : 0;
}

void add_page(std::vector<ListedObject>& all, const pugi::xml_node& page, const Reply& reply,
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

std::vector<ListedObject> S3::list(const std::string& folder, ObjectSpace::Reach reach) {
  std::string prefix(Url(folder).path);
  prefix.erase(0, 1);
  if (!prefix.empty() && !prefix.ends_with('/')) prefix += '/';
  const Link bucket = link(folder, false);
  const std::string query = fmt::format(
      "{}encoding-type=url&list-type=2&prefix={}",
      reach == ObjectSpace::Reach::children ? "delimiter=%2F&" : "", percent_encoded(prefix));
  std::vector<ListedObject> all;
  std::set<std::string> continuations{""};
  for (std::string from;;) {
    const Reply reply = bucket.perform({.action = "list", .query = from + query});
    const Xml page(reply.text, "ListBucketResult", folder, "list");
    add_page(all, page.root(), reply, prefix);
    if (page["IsTruncated"] != "true") break;
    const std::string token = page["NextContinuationToken"];
    if (!continuations.insert(token).second)
      throw protocol_failure(folder, "list", "the server's pages do not advance");
    from = fmt::format("continuation-token={}&", percent_encoded(token));
  }
  std::ranges::sort(all, {}, &ListedObject::name);
  return all;
}

}  // namespace headrace
