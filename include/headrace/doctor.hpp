// Whether this node can move a path's bytes by DMA, why not, and whether that would pay.
// See docs/doctor.md.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace headrace {

namespace detail {
struct VerdictAccess;
}

struct Finding {
  std::string code;
  std::string severity;  ///< "blocker", "warning" or "unknown".
  std::string message;
  std::string fix;  ///< Empty where none is needed or known.
};

/// A GPU and an NVMe controller, by their PCI addresses.
struct GpuDrivePair {
  std::string gpu;
  std::string drive;
  std::string relation;  ///< "same_switch", "same_root", "same_socket" or "cross_socket".
};

/// The doctor's result. An unset member means unknown.
class Verdict {
 public:
  std::optional<bool> direct;     ///< True only if a real read went by DMA.
  std::optional<bool> pays;       ///< Whether DMA would be faster than the other routes.
  std::string summary;            ///< Both answers and the first blocker, in a few lines.
  std::vector<Finding> findings;  ///< The most severe first.
  std::vector<GpuDrivePair> pairs;

  /// The full result, with more fields than this class, as `headrace doctor --json` prints it.
  std::string to_json() const { return json_; }

 private:
  friend struct detail::VerdictAccess;
  std::string json_;
};

struct DoctorOptions {
  /// The `headrace` program, which the doctor runs as a child process to probe the node. A bare
  /// name is searched for on the PATH.
  std::filesystem::path command = "headrace";
  /// The time limit for each step of the child process, in seconds.
  double deadline = 15;
  /// Called about 20 times a second. Throw from it to stop.
  std::function<void()> poll;
};

/// Diagnoses the node and the storage under `path`. Changes nothing, and needs neither root nor a
/// GPU.
Verdict doctor(const std::filesystem::path& path = ".", const DoctorOptions& options = {});

}  // namespace headrace
