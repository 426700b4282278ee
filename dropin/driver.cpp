#include "calls.hpp"
#include "fail.hpp"
#include "per_process.hpp"
#include "process.hpp"
#include "refusal.hpp"

namespace headrace::dropin {

Process& process() {
  static auto& each = *new PerProcess<Process>;
  return each.get();
}

void Process::check_compat_mode() {
  if (parameters.allows_compat()) return;
  SharedReason refusal = session.node_refusal();
  try {
    if (!refusal) session.open_driver();
  } catch (const Refusal& failure) {
    refusal = share(failure.reason());
  }
  if (!refusal) return;
  recorder.not_direct(*refusal);
  throw Failure(driver_not_initialized);
}

// NVIDIA's driver opens only when a file is registered that it may serve.
Status cuFileDriverOpen() {
  process().check_compat_mode();
  ++process().opens;
  return {};
}

// Handles and buffers stay registered, since other parts of a program may still be using them.
Status cuFileDriverClose_v2() {
  std::atomic<long>& opens = process().opens;
  for (long count = opens; count > 0 && !opens.compare_exchange_weak(count, count - 1);) {
  }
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
