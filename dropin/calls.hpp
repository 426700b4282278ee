// Declares the drop-in's implementation of each cuFile function. These report errors by throwing;
// calls.cpp turns the exceptions into return codes.
#pragma once

#include <exception>

#include "storage/cufile/abi.hpp"

namespace headrace::dropin {

using namespace storage::cufile;
using std::size_t;

/// A failed call. `code` is a cuFile Code or an errno.
struct Failure : std::exception {
  explicit Failure(int failure_code) : code(failure_code) {}
  int code;
};

inline void expect(bool condition, Code code = invalid_value) {
  if (!condition) throw Failure(code);
}

/// The current exception as a negated errno or a negated Code. Call it only inside a catch block.
ssize_t current_failure();

// NOLINTNEXTLINE(bugprone-macro-parentheses): they are types
#define HEADRACE_DECLARE(result, name, parameters, arguments) result name parameters;
HEADRACE_CUFILE_IO_CALLS(HEADRACE_DECLARE)
HEADRACE_CUFILE_SETTING_CALLS(HEADRACE_DECLARE)
#undef HEADRACE_DECLARE

}  // namespace headrace::dropin
