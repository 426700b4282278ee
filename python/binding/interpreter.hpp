// Sharing the process with Python: the GIL, Ctrl-C, and the interpreter's exit.
#pragma once

#include <nanobind/nanobind.h>

#include "headrace/detail/waiting.hpp"

namespace headrace::python {

namespace nb = nanobind;

/// Marks a job as running. Made and destroyed with the GIL held.
///
/// A finalising interpreter kills a daemon thread wherever it next asks for the GIL, which would
/// abort the process in mid-job. So before that, such jobs are ended with SystemExit.
class RunningJob {
 public:
  RunningJob();
  RunningJob(const RunningJob&) = delete;
  RunningJob& operator=(const RunningJob&) = delete;
  ~RunningJob();
};

/// Throws what a signal handler raises, or SystemExit. Called without the GIL.
void check_interrupts();

template <class Job>
auto without_gil(Job job) {
  const RunningJob running;
  const nb::gil_scoped_release released;
  const detail::PollScope scope(check_interrupts);
  return job();
}

/// Gives the GIL to a thread of the engine's, and holds the interpreter's exit back meanwhile, for
/// a few seconds at most. Throws if that has begun.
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
