#pragma once

#include <curl/curl.h>

#include <array>
#include <memory>

#include "storage/http/message.hpp"
#include "util/clock.hpp"

namespace headrace::storage::http {

/// The libcurl easy handle for one HttpCall. From `begin` on, only one thread may use it.
class CurlTransfer {
 public:
  explicit CurlTransfer(HttpCall& call) : call_(call) {}
  CurlTransfer(const CurlTransfer&) = delete;
  CurlTransfer& operator=(const CurlTransfer&) = delete;
  ~CurlTransfer() = default;

  CURL* handle() const { return easy_.get(); }
  /// Adds the handle to `multi`. If this returns false, call `finish` at once.
  bool begin(CURLM* multi);
  /// False once the call is cancelled or has stalled.
  bool should_go_on();
  Reply finish(CURLM* multi, CURLcode result);

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    is_set_ &= curl_easy_setopt(handle(), option, value) == CURLE_OK;
  }
  template <class Value>
  Value info(CURLINFO what) const {
    Value value{};
    curl_easy_getinfo(handle(), what, &value);
    return value;
  }

  void add_header(const std::string& line);
  void set_connection(const Request& request);
  void set_authentication(const Request& request);
  void set_callbacks();
  void take_header(std::string_view line);
  void explain(CURLcode result);

  HttpCall& call_;
  Reply reply_;
  bool is_set_ = true;
  std::uint64_t sent_ = 0;
  Clock::time_point last_active_;
  std::array<char, CURL_ERROR_SIZE> detail_{};
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr,
                                                                       curl_slist_free_all};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> easy_{nullptr, curl_easy_cleanup};
};

}  // namespace headrace::storage::http
