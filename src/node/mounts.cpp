#include "node/mounts.hpp"

#include <sys/sysmacros.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <sstream>

#include "util/text.hpp"

namespace headrace::node {
namespace {

namespace fs = std::filesystem;

// The kernel writes a space, a comma and the like as a backslash and three octal digits.
std::string unescape(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    unsigned code = 0;
    const bool is_escape =
        text.size() >= 4 && text[0] == '\\' &&
        std::from_chars(text.data() + 1, text.data() + 4, code, 8).ptr == text.data() + 4;
    out += is_escape ? static_cast<char>(code) : text[0];
    text.remove_prefix(is_escape ? 4 : 1);
  }
  return out;
}

}  // namespace

std::optional<std::string> Mount::option(std::string_view name) const {
  for (const std::string_view each : split(options, ',')) {
    const std::size_t equals = std::min(each.find('='), each.size());
    if (each.substr(0, equals) == name) {
      return unescape(each.substr(std::min(equals + 1, each.size())));
    }
  }
  return std::nullopt;
}

std::vector<Mount> read_mounts(const fs::path& root) {
  std::vector<Mount> mounts;
  std::ifstream table(root / "proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    const auto fields = split(line, ' ');
    if (fields.size() < 10) continue;
    const auto dash = std::find(fields.begin() + 6, fields.end(), "-");
    if (fields.end() - dash < 4) continue;
    mounts.push_back({parse_number<std::uint64_t>(fields[0]).value_or(0), std::string(fields[2]),
                      unescape(fields[4]), unescape(dash[1]), unescape(dash[2]),
                      std::string(fields[5]).append(",").append(dash[3])});
  }
  return mounts;
}

bool awaits_mount(const fs::path& folder) {
  std::error_code error;
  if (fs::exists(folder, error) && !fs::is_empty(folder, error)) return false;
  const fs::path real = fs::weakly_canonical(folder, error);
  const std::vector<Mount> mounts = read_mounts();
  const auto is_mounted = [&](const fs::path& point) {
    return std::ranges::count(mounts, point.string(), &Mount::point) > 0;
  };
  std::ifstream table("/etc/fstab");
  for (std::string line; std::getline(table, line);) {
    std::string source;
    std::string point;
    if (!(std::istringstream(line) >> source >> point) || source.starts_with('#')) continue;
    // Resolving the path of a mounted file system could wait for its server.
    if (!point.starts_with('/') || is_mounted(unescape(point))) continue;
    if (fs::weakly_canonical(unescape(point), error) / "" == real / "") return !is_mounted(real);
  }
  return false;
}

std::string device_numbers(std::uint64_t device) {
  return std::to_string(major(device)) + ':' + std::to_string(minor(device));
}

const Mount* mount_above(std::span<const Mount> mounts, const fs::path& path) {
  const Mount* deepest = nullptr;
  for (const Mount& mount : mounts) {
    const fs::path point(mount.point);
    if (std::ranges::mismatch(point, path).in1 != point.end()) continue;
    if (deepest == nullptr || mount.point.size() >= deepest->point.size()) deepest = &mount;
  }
  return deepest;
}

std::optional<Mount> mount_of_device(std::vector<Mount> mounts, std::uint64_t device,
                                     const fs::path& path) {
  const std::string numbers = device_numbers(device);
  std::erase_if(mounts, [&](const Mount& mount) { return mount.device != numbers; });
  if (mounts.empty()) return std::nullopt;
  const Mount* above = mount_above(mounts, path);
  return above != nullptr ? *above : mounts.front();
}

}  // namespace headrace::node
