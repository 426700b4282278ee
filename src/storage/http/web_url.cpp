#include "storage/http/web_url.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <memory>
#include <new>

#include "storage/location.hpp"
#include "util/text.hpp"

namespace headrace::storage::http {
namespace {

// The component with `prefix` before it, or nothing if the URL lacks it.
std::string url_component(CURLU* url, CURLUPart which, const char* prefix = "") {
  char* text = nullptr;
  const CURLUcode result = curl_url_get(url, which, &text, 0);
  const std::unique_ptr<char, decltype(&curl_free)> owned(text, curl_free);
  if (result == CURLUE_OUT_OF_MEMORY) throw std::bad_alloc();
  return result == CURLUE_OK ? std::string(prefix) + text : "";
}

}  // namespace

WebUrl::WebUrl(std::string_view text) {
  // libcurl would take "http:///file" and "http:/file" for the host "file".
  const std::size_t colon = text.find(':');
  if (colon == std::string_view::npos || text.find_first_not_of('/', colon + 1) != colon + 3)
    return;
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url(curl_url(), curl_url_cleanup);
  if (!url) throw std::bad_alloc();
  // libcurl refuses spaces and control characters, which a path may contain. So the text after the
  // host is escaped for parsing, and unescaped again.
  const std::size_t host_end = std::min(text.size(), text.find_first_of("/?#", colon + 3));
  const std::string escaped =
      std::string(text.substr(0, host_end)) + percent_encoded(text.substr(host_end), "/?#");
  if (curl_url_set(url.get(), CURLUPART_URL, escaped.c_str(),
                   CURLU_NON_SUPPORT_SCHEME | CURLU_PATH_AS_IS) != CURLUE_OK) {
    return;
  }
  scheme = lower_case(url_component(url.get(), CURLUPART_SCHEME));
  user =
      url_component(url.get(), CURLUPART_USER) + url_component(url.get(), CURLUPART_PASSWORD, ":");
  host = url_component(url.get(), CURLUPART_HOST);
  if (host.ends_with(']'))
    host.insert(host.size() - 1, url_component(url.get(), CURLUPART_ZONEID, "%25"));
  host += url_component(url.get(), CURLUPART_PORT, ":");
  path = percent_decoded(url_component(url.get(), CURLUPART_PATH));
  query = percent_decoded(url_component(url.get(), CURLUPART_QUERY));
  // libcurl gives "/" for a URL with no path.
  if (path == "/" && !text.substr(0, text.find_first_of("?#")).ends_with('/')) path.clear();
}

std::string WebUrl::origin() const { return scheme + "://" + lower_case(host); }

}  // namespace headrace::storage::http
