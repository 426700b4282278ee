#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "counters.hpp"
#include "handles.hpp"

namespace headrace {

/// A file of trace events, which Perfetto opens. It is whole JSON after every call, so nothing is
/// held back in memory. Processes that have it open at one time share it. Thread-safe.
class Trace {
 public:
  /// This process's trace at that path. The file starts afresh unless another process has it open.
  /// One that is removed or emptied starts again. Throws if it cannot be written, or is no trace.
  static Trace& at(const std::filesystem::path& path);

  explicit Trace(const std::filesystem::path& path);

  /// `phases` are the parts of the device's span, where those are known. Throws if it cannot write.
  void add(const Passage& passage, std::span<const Span> phases);

 private:
  struct Lane {
    int id = 0;
    Clock::time_point free_from;
  };

  void open();
  off_t size() const;
  std::string event(const std::string& track, const Span& span, const std::string& arguments);
  void append(const std::string& events);

  const std::filesystem::path path_;
  const std::string name_;
  Descriptor file_;
  std::mutex mutex_;
  std::map<std::string, std::vector<Lane>> tracks_;  // spans that overlap take a lane each
};

}  // namespace headrace
