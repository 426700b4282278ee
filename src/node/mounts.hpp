// The mount table.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::node {

struct Mount {
  std::uint64_t id = 0;
  std::string device;  ///< As "major:minor".
  std::string point;
  std::string type;
  std::string source;
  std::string options;  ///< The mount's and the file system's, with commas between.

  /// The option's value: empty if it has none, and unset if the mount lacks the option.
  std::optional<std::string> option(std::string_view name) const;
};

/// The mounts of this process. Empty if they cannot be read. `root` is the folder that holds proc/.
std::vector<Mount> read_mounts(const std::filesystem::path& root = "/");

/// Whether /etc/fstab has a file system for this folder, which is not mounted, and hides nothing:
/// the folder is empty or absent.
bool awaits_mount(const std::filesystem::path& folder);

/// An st_dev, as "major:minor".
std::string device_numbers(std::uint64_t device);

/// The deepest mount that lies above a path, which has no links or dots in it. Null if none does.
const Mount* mount_above(std::span<const Mount> mounts, const std::filesystem::path& path);

/// A mount of the device with this st_dev: the one above `path`, or else the first.
std::optional<Mount> mount_of_device(std::vector<Mount> mounts, std::uint64_t device,
                                     const std::filesystem::path& path = {});

}  // namespace headrace::node
