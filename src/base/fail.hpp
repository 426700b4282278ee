// Throwing errors with formatted messages.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

#include "headrace/detail/sizes.hpp"
#include "headrace/error.hpp"

namespace headrace {

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

std::string errno_text(int code);

/// The error for a system call that failed with `code` while doing `action` to `object`.
Error system_failure(std::string_view object, std::string_view action, int code);

/// `text` in quotes, cut short if a file made it very long.
std::string quote(std::string_view text);

}  // namespace headrace
