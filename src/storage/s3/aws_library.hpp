// Includes and starts aws-c-auth, AWS's C library for credentials and signatures.
#pragma once

// clang-format off
#include <aws/renamed.h>  // must come first; see cmake/Aws.cmake
#include <aws/auth/credentials.h>
// clang-format on

#include <memory>
#include <string>
#include <string_view>

#include "util/fork.hpp"

namespace headrace::storage::s3 {

/// The allocator that the library's functions take. The first call initialises the library.
inline aws_allocator* aws_library() {
  const ForkDelay delay;
  return made_once([] {
    aws_auth_library_init(aws_default_allocator());
    return aws_default_allocator();
  });
}

inline aws_byte_cursor as_cursor(std::string_view text) {
  return aws_byte_cursor_from_array(text.data(), text.size());
}

inline std::string as_string(aws_byte_cursor cursor) {
  return {cursor.ptr, cursor.ptr + cursor.len};
}

/// Owns one of the library's objects, which may be null.
template <class Object>
auto aws_owner(Object* object, auto* release) {
  return std::unique_ptr<Object, decltype(release)>(object, release);
}

}  // namespace headrace::storage::s3
