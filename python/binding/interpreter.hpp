// Sharing the process with Python: the GIL, Ctrl-C, and the interpreter's exit.
#pragma once

#include <nanobind/nanobind.h>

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

template <class Job>
auto without_gil(Job job) {
  const RunningJob running;
  const nb::gil_scoped_release released;
  return job();
}

/// Throws what a signal handler raises, or SystemExit. Called without the GIL.
void check_interrupts();

/// Registers the hooks that RunningJob needs.
void watch_for_exit();

}  // namespace headrace::python
