#include "interpreter.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "util/error.hpp"

namespace headrace::python {
namespace {

std::atomic<int> running_jobs = 0;
std::atomic<int> threads_delaying_exit = 0;
std::atomic<std::thread::id> exiting_thread;
PyObject* progress_callback = nullptr;  // the GIL guards it

// A thread that gets SystemExit frees its tensors. PyTorch releases the GIL for that, and aborts
// the process if Python has ended meanwhile. So the exit waits until the thread is gone.
struct EndingThread {
  EndingThread() { ++threads_delaying_exit; }
  EndingThread(const EndingThread&) = delete;
  EndingThread& operator=(const EndingThread&) = delete;
  ~EndingThread() { --threads_delaying_exit; }
};

void raise_if_exiting() {
  const std::thread::id exiting = exiting_thread;
  if (exiting == std::thread::id() || exiting == std::this_thread::get_id()) return;
  thread_local const EndingThread ending;
  PyErr_SetNone(PyExc_SystemExit);
  throw nb::python_error();
}

void end_other_jobs() {
  exiting_thread = std::this_thread::get_id();
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  while (running_jobs > 0 ||
         (threads_delaying_exit > 0 && std::chrono::steady_clock::now() < end)) {
    const nb::gil_scoped_release released;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace

RunningJob::RunningJob() {
  raise_if_exiting();
  ++running_jobs;
}

RunningJob::~RunningJob() { --running_jobs; }

void check_interrupts() {
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  raise_if_exiting();
}

void report_progress(std::uint64_t bytes_done, std::uint64_t bytes_total) {
  const nb::gil_scoped_acquire held;
  check_interrupts();
  const nb::handle callback = progress_callback;
  if (callback.is_valid()) callback(bytes_done, bytes_total);
}

void set_progress_callback(nb::callable callback) { progress_callback = callback.release().ptr(); }

VisitingThread::VisitingThread() {
  ++threads_delaying_exit;
  if (exiting_thread.load() != std::thread::id()) {
    --threads_delaying_exit;
    throw Error(ErrorKind::storage, "Python is exiting, and cannot be asked for credentials",
                ErrorCause::cancelled);
  }
  state_ = PyGILState_Ensure();
}

VisitingThread::~VisitingThread() {
  PyGILState_Release(state_);
  --threads_delaying_exit;
}

void release_later(PyObject* object) {
  const auto release = [](void* held) {
    Py_DecRef(static_cast<PyObject*>(held));
    return 0;
  };
  ++threads_delaying_exit;
  if (exiting_thread.load() == std::thread::id()) Py_AddPendingCall(release, object);
  --threads_delaying_exit;
}

void watch_for_exit() {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(end_other_jobs));
  pthread_atfork(nullptr, nullptr, [] { running_jobs = threads_delaying_exit = 0; });
}

}  // namespace headrace::python
