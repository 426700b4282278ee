#include "interpreter.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace headrace::python {
namespace {

std::atomic<int> running_jobs = 0;
std::atomic<std::thread::id> exiting_thread;

void leave_if_exiting() {
  const std::thread::id exiting = exiting_thread;
  if (exiting == std::thread::id() || exiting == std::this_thread::get_id()) return;
  PyErr_SetNone(PyExc_SystemExit);
  throw nb::python_error();
}

void end_other_jobs() {
  exiting_thread = std::this_thread::get_id();
  while (running_jobs > 0) {
    const nb::gil_scoped_release released;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace

RunningJob::RunningJob() {
  leave_if_exiting();
  ++running_jobs;
}

RunningJob::~RunningJob() { --running_jobs; }

void check_interrupts() {
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  leave_if_exiting();
}

void watch_for_exit() {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(end_other_jobs));
  pthread_atfork(nullptr, nullptr, [] { running_jobs = 0; });
}

}  // namespace headrace::python
