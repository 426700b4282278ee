// The table that the preloaded library calls through.
#include "calls.hpp"

#include <cerrno>
#include <mutex>
#include <string_view>

#include "fail.hpp"
#include "process.hpp"

namespace headrace::dropin {
namespace {

// cuFile's codes say too little of a fault in the set-up, so the first is spelled out.
void explain(const char* message) {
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

// Where NVIDIA's library is in use it answers, and the drop-in learns the settings that it accepts.
template <class Member, class Ours, class... Arguments>
Status shared_call(std::string_view name, Member member, Ours ours, Arguments... arguments) {
  return guarded<Status>([&] {
    const bool needs_driver = name != "cuFileGetVersion";
    const Calls* theirs = needs_driver ? process().nvidia_as_opened() : process().nvidia();
    if (theirs == nullptr || theirs->*member == nullptr) return ours(arguments...);
    const Status status = (theirs->*member)(arguments...);
    const bool sets = name.find("Get") == std::string_view::npos;
    if (sets && status.code == ok) guarded<Status>([&] { return ours(arguments...); });
    return status;
  });
}

constexpr auto unsupported = [](auto... /*arguments*/) { return Status{platform_not_supported}; };

// NOLINTBEGIN(bugprone-macro-parentheses): they are types and lists
#define HEADRACE_OURS(result, name, parameters, arguments) \
  calls.name = [] parameters { return guarded<result>([&] { return name arguments; }); };
#define HEADRACE_SHARED(ours, name, parameters, arguments)                                         \
  calls.name = [] parameters {                                                                     \
    return [](auto... each) { return shared_call(#name, &Calls::name, ours, each...); } arguments; \
  };
#define HEADRACE_BOTH(result, name, parameters, arguments) \
  HEADRACE_SHARED(name, name, parameters, arguments)
#define HEADRACE_THEIRS(result, name, parameters, arguments) \
  HEADRACE_SHARED(unsupported, name, parameters, arguments)
// NOLINTEND(bugprone-macro-parentheses)

Calls make_calls() {
  Calls calls;
  HEADRACE_CUFILE_IO_CALLS(HEADRACE_OURS)
  HEADRACE_CUFILE_SETTING_CALLS(HEADRACE_BOTH)
  HEADRACE_CUFILE_DRIVER_CALLS(HEADRACE_THEIRS)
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
    explain(error.what());
    if (error.kind() == ErrorKind::device) return -cuda_driver_error;
    return error.kind() == ErrorKind::argument ? -invalid_value : -internal_error;
  } catch (...) {
    return -internal_error;
  }
}

}  // namespace headrace::dropin

extern "C" [[gnu::visibility("default")]] const headrace::cufile::Calls* headrace_cufile_calls() {
  static const headrace::cufile::Calls calls = headrace::dropin::make_calls();
  return &calls;
}
