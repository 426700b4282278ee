// Sharing the process with Python: the GIL, Ctrl-C, and the interpreter's exit.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "util/cancel.hpp"

namespace headrace::python {

namespace nb = nanobind;

/// Marks a job as running. Made and destroyed with the GIL held.
///
/// A finalising interpreter kills a daemon thread when it next asks for the GIL, which would abort
/// the process in the middle of a job. So an exit hook first ends such jobs with SystemExit.
class RunningJob {
 public:
  RunningJob();
  RunningJob(const RunningJob&) = delete;
  RunningJob& operator=(const RunningJob&) = delete;
  ~RunningJob();
};

/// The cancellation check of a Python thread: throws what a signal handler raises, or SystemExit.
/// Called without the GIL.
void check_interrupts();

/// `check_interrupts` as a job's option `progress`. It passes the counts to the progress callback.
void report_progress(std::uint64_t bytes_done, std::uint64_t bytes_total);
/// Sets the Python function that `report_progress` calls, for the life of the process.
void set_progress_callback(nb::callable callback);

/// A scope in which the GIL is released, and waits answer Ctrl-C.
struct ReleasedGil {
  RunningJob running;
  nb::gil_scoped_release released;
  CancelScope scope{check_interrupts};
};

/// Makes a bound function run in a ReleasedGil. The function must touch no Python object.
inline constexpr nb::call_guard<ReleasedGil> releases_gil;

template <class Job>
auto without_gil(Job job) {
  const ReleasedGil released;
  return job();
}

/// Takes the GIL on one of the engine's threads, and delays the interpreter's exit meanwhile, for a
/// few seconds at most. Throws with ErrorCause::cancelled if the exit has begun.
class VisitingThread {
 public:
  VisitingThread();
  VisitingThread(const VisitingThread&) = delete;
  VisitingThread& operator=(const VisitingThread&) = delete;
  ~VisitingThread();

 private:
  PyGILState_STATE state_{};
};

/// Gives up a reference, from any thread, without waiting for the GIL.
void release_later(PyObject* object);

/// Registers the hooks that RunningJob needs.
void watch_for_exit();

}  // namespace headrace::python
