// The one dialect of globs, for paths, tensor names and device maps.
//
// `*` matches any text, `?` one character, and `[...]` one character of a set. A set holds
// characters, ranges such as `0-9` and classes such as `[:digit:]`; a leading `!` or `^` negates
// it. A backslash is an ordinary character, so `[*]` matches a star. Text is UTF-8 in every locale.
#pragma once

#include <string_view>

namespace headrace::inline util {

inline constexpr std::string_view glob_wildcards = "*?[";

bool matches_glob(std::string_view glob, std::string_view text);

}  // namespace headrace::inline util
