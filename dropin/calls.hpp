// The drop-in's version of each of cuFile's functions. They fail by throwing.
#pragma once

#include <exception>

#include "abi.hpp"

namespace headrace::dropin {

using namespace cufile;
using std::size_t;

/// Holds a Code or an errno.
struct Failure : std::exception {
  explicit Failure(int failure_code) : code(failure_code) {}
  int code;
};

inline void expect(bool holds, Code code = invalid_value) {
  if (!holds) throw Failure(code);
}

/// Inside a catch block: the exception as a negated errno or a negated Code.
ssize_t current_failure();

// NOLINTNEXTLINE(bugprone-macro-parentheses): they are types
#define HEADRACE_DECLARE(result, name, parameters, arguments) result name parameters;
HEADRACE_CUFILE_IO_CALLS(HEADRACE_DECLARE)
HEADRACE_CUFILE_SETTING_CALLS(HEADRACE_DECLARE)
#undef HEADRACE_DECLARE

}  // namespace headrace::dropin
