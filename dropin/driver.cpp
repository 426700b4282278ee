#include "calls.hpp"
#include "fail.hpp"
#include "per_process.hpp"
#include "process.hpp"
#include "refusal.hpp"

namespace headrace::dropin {
namespace {

SharedReason try_to_open(Session& session) {
  try {
    if (!session.node_refusal()) session.open_driver();
    return session.node_refusal();
  } catch (const Refusal& failure) {
    return share(failure.reason());
  }
}

}  // namespace

Process& process() {
  static auto& each = *new PerProcess<Process>;
  return each.get();
}

const Calls* Process::nvidia_as_opened() {
  return is_open && try_to_open(session) ? nullptr : nvidia();
}

void Process::check_compat_mode() {
  if (parameters.allows_compat()) return;
  const SharedReason refusal = try_to_open(session);
  if (!refusal) return;
  recorder.not_direct(*refusal);
  throw Failure(driver_not_initialized);
}

// NVIDIA's driver is slow to open, so that waits for a file or a call that needs it.
Status cuFileDriverOpen() {
  process().check_compat_mode();
  ++process().opens;
  process().is_open = true;
  return {};
}

// Handles and buffers stay registered, since other parts of a program may still be using them.
Status cuFileDriverClose_v2() {
  std::atomic<long>& opens = process().opens;
  for (long count = opens; count > 0 && !opens.compare_exchange_weak(count, count - 1);) {
  }
  process().is_open = opens > 0;
  return {};
}

Status cuFileDriverClose() { return cuFileDriverClose_v2(); }
long cuFileUseCount() { return process().opens; }

Status cuFileGetVersion(int* version) {
  expect(version != nullptr);
  *version = 1150;
  return {};
}

}  // namespace headrace::dropin
