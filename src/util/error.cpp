#include "headrace/error.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <system_error>

#include "util/error.hpp"
#include "util/utf8.hpp"

namespace headrace::inline util {
namespace {

bool is_control_or_bidi(std::uint32_t c) {
  return c < 0x20 || (c >= 0x7f && c <= 0x9f) || (c >= 0x2028 && c <= 0x202e) ||
         (c >= 0x2066 && c <= 0x2069);
}

struct ErrnoCause {
  int code;
  ErrorCause cause;
};

// The first entry for a cause has its usual errno.
constexpr std::array errno_causes{
    ErrnoCause{0, ErrorCause::none},
    ErrnoCause{EACCES, ErrorCause::denied},
    ErrnoCause{EEXIST, ErrorCause::already_exists},
    ErrnoCause{ENOTDIR, ErrorCause::not_a_folder},
    ErrnoCause{ESTALE, ErrorCause::changed},
    ErrnoCause{ECANCELED, ErrorCause::cancelled},
    ErrnoCause{EPROTO, ErrorCause::protocol},
    ErrnoCause{ENOTSUP, ErrorCause::unsupported},
    ErrnoCause{EIO, ErrorCause::damaged_media},
    ErrnoCause{EBADMSG, ErrorCause::damaged_media},
    ErrnoCause{EUCLEAN, ErrorCause::damaged_media},
    ErrnoCause{ENOSPC, ErrorCause::no_space},
    ErrnoCause{EDQUOT, ErrorCause::no_space},
    ErrnoCause{EFBIG, ErrorCause::no_space},
    ErrnoCause{EMFILE, ErrorCause::no_descriptors},
};

ErrorCause cause_of_errno(int code) {
  const auto* found = std::ranges::find(errno_causes, code, &ErrnoCause::code);
  return found != errno_causes.end() ? found->cause : ErrorCause::system;
}

int usual_errno(ErrorCause cause) {
  const auto* found = std::ranges::find(errno_causes, cause, &ErrnoCause::cause);
  return found != errno_causes.end() ? found->code : 0;
}

}  // namespace

}  // namespace headrace::inline util

namespace headrace {

std::string printable(std::string_view text) {
  // This loop has no early exit, so that the compiler vectorizes it.
  std::uint8_t highest = 0;
  for (const char c : text) highest = std::max(highest, static_cast<std::uint8_t>(c - ' '));
  if (highest <= '~' - ' ') return std::string(text);
  std::string out;
  while (!text.empty()) {
    const CodePoint c = first_code_point(text);
    if (c.length == 0) {
      out += fmt::format("\\x{:02x}", static_cast<std::uint8_t>(text.front()));
    } else if (is_control_or_bidi(c.value)) {
      out += fmt::format("\\u{:04x}", c.value);
    } else {
      out += text.substr(0, c.length);
    }
    text.remove_prefix(c.length == 0 ? 1 : c.length);
  }
  return out;
}

Error::Error(ErrorKind kind, std::string_view message, int system_error)
    : Error(kind, message, system_error == 0 ? ErrorCause::none : ErrorCause::system,
            system_error) {}

Error::Error(ErrorKind kind, std::string_view message, ErrorCause cause, int system_error)
    : std::runtime_error(printable(message)),
      kind_(kind),
      cause_(cause),
      system_error_(system_error != 0 ? system_error : usual_errno(cause)) {}

}  // namespace headrace

namespace headrace::inline util {

Error with_message(const Error& error, std::string_view message) {
  return {error.kind(), message, error.cause(), error.system_error()};
}

std::string errno_text(int code) { return std::generic_category().message(code); }

Error system_failure(std::string_view object, std::string_view action, int code) {
  const char* fix = code == EMFILE ? "; raise the limit with 'ulimit -n'" : "";
  return {code == ENOENT ? ErrorKind::not_found : ErrorKind::storage,
          fmt::format("{}: cannot {}: {}{}", object, action, errno_text(code), fix),
          cause_of_errno(code), code};
}

std::string quote(std::string_view text) {
  constexpr std::size_t longest = 200;
  return fmt::format("'{}{}'", text.substr(0, longest), text.size() > longest ? "..." : "");
}

}  // namespace headrace::inline util
