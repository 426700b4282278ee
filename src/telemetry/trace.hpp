// Timelines of chunks: a trace file for Perfetto, and NVTX ranges for Nsight Systems.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "telemetry/counters.hpp"
#include "util/handles.hpp"

namespace headrace::telemetry {

/// A file of trace events, which Perfetto opens. It is complete JSON after every call, so nothing
/// is held back in memory. Processes that have it open at the same time share it. Thread-safe.
class Trace {
 public:
  /// This process's trace at that path. The file starts afresh unless another process has it open,
  /// and also if it is later removed or emptied. Throws if the file cannot be written, or exists
  /// and is not a trace.
  static Trace& at(const std::filesystem::path& path);

  explicit Trace(const std::filesystem::path& path);

  /// Appends a chunk's events. `phases` subdivide the device step, if they are known. Throws if the
  /// file cannot be written.
  void add(const ChunkRecord& chunk, std::span<const Span> phases);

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

/// Starts an NVTX range in the domain "Headrace", which may end on another thread. With no tool
/// attached it costs one test of a pointer and returns 0. It does nothing in a build without CUDA.
std::uint64_t start_nvtx_range(const char* name);
void end_nvtx_range(std::uint64_t range);

}  // namespace headrace::telemetry
