#pragma once

#include <mutex>
#include <set>
#include <string>

#include "direction.hpp"
#include "handles.hpp"
#include "headrace/detail/run_record.hpp"
#include "headrace/report.hpp"
#include "headrace/tensor.hpp"

namespace headrace::dropin {

/// Writes the record of `headrace run`, where there is one. Thread-safe.
class Recorder {
 public:
  Recorder();

  void add(Direction direction, DeviceId device, const Report& report);
  void not_direct(const Reason& reason) { note("not_direct", reason); }

 private:
  void note(const char* list, const Reason& reason);

  std::string path_;
  Mapping record_;
  std::mutex mutex_;
  std::set<std::string> noted_;
};

}  // namespace headrace::dropin
