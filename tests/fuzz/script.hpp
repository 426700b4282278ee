// A server that is only a text. It takes the place of HttpClient and Backoff when the program is
// linked, so no socket is opened, wherever a reply redirects, and no retry waits.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "storage/http/message.hpp"

namespace headrace::fuzz {

/// While it lives, each request gets its next reply. Replies are separated by form feeds, and each
/// has a status, lines of headers, an empty line and a body. A '!' after the status breaks the
/// connection after the body.
class Script {
 public:
  /// Makes the bytes that are sent from the body as it is written.
  using Expand =
      std::function<std::string(const storage::http::Reply& head, std::string_view body)>;

  explicit Script(std::string_view text, Expand expand = nullptr);
  ~Script();

  void answer(storage::http::HttpCall& call);

 private:
  std::string_view rest_;
  Expand expand_;
};

}  // namespace headrace::fuzz
