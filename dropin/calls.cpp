// Builds the table of functions that preload.cpp calls, and turns exceptions into cuFile's codes.
#include "calls.hpp"

#include <cerrno>
#include <mutex>
#include <type_traits>

#include "process.hpp"
#include "util/error.hpp"

namespace headrace::dropin {
namespace {

// Prints the first setup error, because cuFile's error codes cannot describe it.
void print_first_error(const char* message) {
  static std::once_flag once;
  std::call_once(once, [&] { fmt::print(stderr, "headrace: {}\n", message); });
}

template <class Result, class Call>
Result guarded(Call call) {
  try {
    return call();
  } catch (...) {
    const ssize_t failure = current_failure();
    if (is_code(failure)) return as_result<Result>(static_cast<int>(-failure));
    errno = static_cast<int>(-failure);
    return as_result<Result>(std::is_same_v<Result, Status> ? internal_error : 1);
  }
}

// Whether NVIDIA's library needs its driver open to answer this call.
template <auto Member>
constexpr bool needs_driver = true;
template <>
constexpr bool needs_driver<&Calls::cuFileGetVersion> = false;

// A getter returns its result through a pointer to non-const. No setter takes one.
template <class Argument>
constexpr bool is_output =
    std::is_pointer_v<Argument> && !std::is_const_v<std::remove_pointer_t<Argument>>;

// Runs a settings or driver call. If NVIDIA's library is in use, that library answers, and a
// setting that it accepts is also applied to the drop-in. Otherwise `fallback` answers.
template <auto Member, class Fallback, class... Arguments>
Status shared_call(Fallback fallback, Arguments... arguments) {
  return guarded<Status>([&] {
    const Calls* nvidia = needs_driver<Member> ? process().nvidia_as_opened() : process().nvidia();
    if (nvidia == nullptr || nvidia->*Member == nullptr) return fallback(arguments...);
    const Status status = (nvidia->*Member)(arguments...);
    constexpr bool is_setter = !(is_output<Arguments> || ...);
    if (is_setter && status.code == ok) guarded<Status>([&] { return fallback(arguments...); });
    return status;
  });
}

constexpr auto unsupported = [](auto... /*arguments*/) { return Status{platform_not_supported}; };

// NOLINTBEGIN(bugprone-macro-parentheses): they are types and lists
#define HEADRACE_SERVE(result, name, parameters, arguments) \
  calls.name = [] parameters { return guarded<result>([&] { return name arguments; }); };
#define HEADRACE_SHARED(fallback, name, parameters, arguments)                                  \
  calls.name = [] parameters {                                                                  \
    return [](auto... each) { return shared_call<&Calls::name>(fallback, each...); } arguments; \
  };
#define HEADRACE_SHARE_SETTING(result, name, parameters, arguments) \
  HEADRACE_SHARED(name, name, parameters, arguments)
#define HEADRACE_NVIDIA_ONLY(result, name, parameters, arguments) \
  HEADRACE_SHARED(unsupported, name, parameters, arguments)
// NOLINTEND(bugprone-macro-parentheses)

Calls make_calls() {
  Calls calls;
  HEADRACE_CUFILE_IO_CALLS(HEADRACE_SERVE)
  HEADRACE_CUFILE_SETTING_CALLS(HEADRACE_SHARE_SETTING)
  HEADRACE_CUFILE_DRIVER_CALLS(HEADRACE_NVIDIA_ONLY)
  return calls;
}

}  // namespace

ssize_t current_failure() {
  try {
    throw;
  } catch (const Failure& failure) {
    return -failure.code;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::storage) {
      return error.system_error() != 0 ? -error.system_error() : -EIO;
    }
    print_first_error(error.what());
    if (error.kind() == ErrorKind::device) return -cuda_driver_error;
    return error.kind() == ErrorKind::argument ? -invalid_value : -internal_error;
  } catch (...) {
    return -internal_error;
  }
}

}  // namespace headrace::dropin

extern "C" [[gnu::visibility("default")]] const headrace::storage::cufile::Calls*
headrace_cufile_calls() {
  static const headrace::storage::cufile::Calls calls = headrace::dropin::make_calls();
  return &calls;
}
