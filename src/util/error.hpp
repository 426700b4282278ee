// Making and throwing Errors, and the typed causes on which code may branch.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "headrace/error.hpp"
#include "util/text.hpp"

namespace headrace {

/// Why an Error happened, where its ErrorKind is too coarse. Code branches on the kind or the
/// cause, and never on the message or the errno. Each comment begins with the errno that users see.
enum class ErrorCause : std::uint8_t {
  none,            ///< 0: the kind says all.
  system,          ///< Any: a failure of the node or the network that no code tells apart.
  denied,          ///< EACCES: no permission, or no valid credentials.
  already_exists,  ///< EEXIST: another writer has made the file or object first.
  not_a_folder,    ///< ENOTDIR: a path leads through a file.
  changed,         ///< ESTALE: a file or object changed while it was read.
  cancelled,       ///< ECANCELED
  protocol,        ///< EPROTO: a server's reply cannot be used.
  unsupported,     ///< ENOTSUP: sound data needs a newer Headrace, or a library that is missing.
  damaged_media,   ///< EIO, EBADMSG or EUCLEAN, from a drive or a file system.
  no_space,        ///< ENOSPC, EDQUOT or EFBIG
  no_descriptors,  ///< EMFILE
};

}  // namespace headrace

namespace headrace::inline util {

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

/// The error for a system call that failed with the errno `code` while doing `action` to `object`.
/// Its kind and cause follow from the errno.
Error system_failure(std::string_view object, std::string_view action, int code);

/// `error` with another message. It keeps the kind, the cause and the errno.
Error with_message(const Error& error, std::string_view message);

std::string errno_text(int code);

/// `text` in quotes, cut short if a file made it very long.
std::string quote(std::string_view text);

}  // namespace headrace::inline util
