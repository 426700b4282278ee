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
struct VerdictText;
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

/// What is unset is unknown.
class Verdict {
 public:
  std::optional<bool> direct;     ///< True only where a real read went by DMA.
  std::optional<bool> pays;       ///< Whether DMA would be faster than the other routes.
  std::string summary;            ///< Both of those and the first blocker, in a few lines.
  std::vector<Finding> findings;  ///< The gravest first.
  std::vector<GpuDrivePair> pairs;

  /// All that was found, which is more than these, as the command prints it with --json.
  std::string to_json() const { return json_; }

 private:
  friend struct detail::VerdictText;
  std::string json_;
};

struct DoctorOptions {
  /// The `headrace` command, which examines the node in a process of its own. A bare name is looked
  /// for on the PATH.
  std::filesystem::path command = "headrace";
  /// The seconds that each step of that process may take.
  double deadline = 15;
  /// Called about 20 times a second. Throw from it to stop.
  std::function<void()> poll;
};

/// It changes nothing, and needs neither root nor a GPU.
Verdict doctor(const std::filesystem::path& path = ".", const DoctorOptions& options = {});

}  // namespace headrace
