#include "storage/http/curl_transfer.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <cstring>

#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"
#include "util/text.hpp"

namespace headrace::storage::http {
namespace {

// This takes fewer system calls than libcurl's 16 KiB, and still fits in a core's own cache.
constexpr long buffer_size = 256 * KiB;

// The system's CA bundle, or null if libcurl's default exists. A libcurl that came in a wheel knows
// only the paths of the distribution that built it.
const char* system_certificates() {
  const char* own = curl_version_info(CURLVERSION_NOW)->cainfo;
  if (own == nullptr || ::access(own, R_OK) == 0) return nullptr;
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (::access(file, R_OK) == 0) return file;
  }
  return nullptr;
}

Fault fault_of(CURLcode result) {
  switch (result) {
    case CURLE_OK:
      return Fault::none;
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_CONNECT:
      return Fault::unreachable;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return Fault::untrusted;
    case CURLE_FAILED_INIT:
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
    case CURLE_OUT_OF_MEMORY:
      return Fault::unusable;
    default:
      return Fault::broken;
  }
}

curl_socket_t open_socket(void* /*unused*/, curlsocktype /*purpose*/, curl_sockaddr* address) {
  return ::socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
}

}  // namespace

bool CurlTransfer::begin(CURLM* multi) {
  last_active_ = Clock::now();
  easy_.reset(curl_easy_init());
  if (!easy_ || !should_go_on()) return false;
  const Request& request = call_.request();
  set_connection(request);
  set_callbacks();
  if (request.method != "GET") set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
  if (request.method == "PUT" || request.method == "POST") {
    set(CURLOPT_UPLOAD, 1L);
    set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
  }
  if (const auto& range = request.range) {
    set(CURLOPT_RANGE, fmt::format("{}-{}", range->offset, range->end() - 1).c_str());
  }
  for (const std::string& line : request.headers) add_header(line);
  set_authentication(request);
  set(CURLOPT_HTTPHEADER, headers_.get());
  return is_set_ && curl_multi_add_handle(multi, handle()) == CURLM_OK;
}

void CurlTransfer::add_header(const std::string& line) {
  curl_slist* const longer = line.find_first_of("\r\n") == std::string::npos
                                 ? curl_slist_append(headers_.get(), line.c_str())
                                 : nullptr;
  is_set_ &= longer != nullptr;
  if (!headers_) headers_.reset(longer);
}

void CurlTransfer::set_connection(const Request& request) {
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_PATH_AS_IS, 1L);  // a key may hold "/../"
  // HTTP/2 would put all requests on one connection, and servers limit each connection's rate.
  set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  set(CURLOPT_USERAGENT, "headrace");
  set(CURLOPT_ACCEPT_ENCODING, "identity");
  set(CURLOPT_HTTP_CONTENT_DECODING, 0L);
  set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, buffer_size);
  set(CURLOPT_UPLOAD_BUFFERSIZE, buffer_size);
  set(CURLOPT_ERRORBUFFER, detail_.data());
  const TrustStore& trust = request.trust;
  const char* const usual = made_once([] { return system_certificates(); });
  if (const char* file = trust.file.empty() ? usual : trust.file.c_str()) set(CURLOPT_CAINFO, file);
  if (!trust.searches_folder) {
    set(CURLOPT_CAPATH, static_cast<const char*>(nullptr));
  } else if (!trust.folder.empty()) {
    set(CURLOPT_CAPATH, trust.folder.c_str());
  }
}

void CurlTransfer::set_authentication(const Request& request) {
  const Authentication& auth = request.auth;
  if (auth.kind == Authentication::Kind::bearer) add_header("Authorization: Bearer " + auth.token);
  if (!auth.headers_for) return;
  try {
    for (const std::string& line : auth.headers_for(request)) add_header(line);
  } catch (const std::exception& error) {
    reply_ = {.fault = Fault::unusable, .cause = error.what()};
    is_set_ = false;
  }
}

void CurlTransfer::set_callbacks() {
  using Size = std::size_t;
  for (const CURLoption data :
       {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_READDATA, CURLOPT_SEEKDATA}) {
    set(data, this);
  }
  set(CURLOPT_OPENSOCKETFUNCTION, open_socket);
  set(
      CURLOPT_HEADERFUNCTION, +[](char* line, Size, Size size, CurlTransfer* self) {
        self->take_header({line, size});
        return size;
      });
  set(
      CURLOPT_WRITEFUNCTION, +[](char* bytes, Size, Size size, CurlTransfer* self) {
        self->last_active_ = Clock::now();
        if (self->call_.on_body(self->reply_, std::as_bytes(std::span(bytes, size)))) return size;
        self->reply_.fault = Fault::declined;
        return Size{0};
      });
  set(
      CURLOPT_READFUNCTION, +[](char* out, Size, Size room, CurlTransfer* self) {
        const auto rest = self->call_.request().body.subspan(self->sent_);
        const Size size = std::min(room, rest.size());
        if (size > 0) std::memcpy(out, rest.data(), size);
        self->sent_ += size;
        self->last_active_ = Clock::now();
        return size;
      });
  // libcurl sends a body again by itself when a kept connection turns out to be closed.
  set(
      CURLOPT_SEEKFUNCTION, +[](CurlTransfer* self, curl_off_t offset, int /*origin*/) {
        self->sent_ = static_cast<std::uint64_t>(offset);
        return CURL_SEEKFUNC_OK;
      });
}

void CurlTransfer::take_header(std::string_view line) {
  last_active_ = Clock::now();
  if (line.starts_with("HTTP/")) reply_.headers.clear();
  if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
    reply_.headers[lower_case(line.substr(0, colon))] = trim(line.substr(colon + 1));
  } else if (trim(line).empty()) {
    reply_.status = info<long>(CURLINFO_RESPONSE_CODE);
    reply_.url = call_.request().url;
  }
}

bool CurlTransfer::should_go_on() {
  const double timeout = call_.request().stall_seconds;
  if (call_.is_cancelled()) {
    reply_.fault = Fault::cancelled;
  } else if (in_seconds(Clock::now() - last_active_) > timeout) {
    reply_.fault = Fault::stalled;
    reply_.cause = fmt::format("no byte came for {:.3g} s", timeout);
  }
  return reply_.fault == Fault::none;
}

void CurlTransfer::explain(CURLcode result) {
  reply_.fault = fault_of(result);
  // Other details may quote a URL, or a proxy's password.
  const bool has_safe_detail =
      reply_.fault == Fault::untrusted || result == CURLE_COULDNT_CONNECT ||
      result == CURLE_COULDNT_RESOLVE_HOST || result == CURLE_SSL_CONNECT_ERROR;
  reply_.cause =
      has_safe_detail && detail_[0] != '\0' ? detail_.data() : curl_easy_strerror(result);
  if (result == CURLE_SSL_CONNECT_ERROR) reply_.fault = Fault::unreachable;
  if (const long status = info<long>(CURLINFO_HTTP_CONNECTCODE); status >= 300) {
    reply_.fault = status >= 500 ? Fault::unreachable : Fault::unusable;
    reply_.cause = fmt::format("the proxy answered with status {}", status);
  }
}

Reply CurlTransfer::finish(CURLM* multi, CURLcode result) {
  if (reply_.fault == Fault::none && result != CURLE_OK) explain(result);
  if (const char* next = info<char*>(CURLINFO_REDIRECT_URL)) reply_.redirect = next;
  curl_multi_remove_handle(multi, handle());
  return std::move(reply_);
}

}  // namespace headrace::storage::http
