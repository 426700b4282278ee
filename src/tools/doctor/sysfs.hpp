// Helpers that read small files in /sys and /proc. None of them throws for an unreadable file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "util/text.hpp"

namespace headrace::tools::doctor {

namespace fs = std::filesystem;

/// The file's text, trimmed. Empty if the file cannot be read.
std::string read_sysfs_text(const fs::path& file);

/// The file's first word, parsed as a number.
template <class Number>
std::optional<Number> read_sysfs_number(const fs::path& file) {
  const std::string text = read_sysfs_text(file);
  return parse_number<Number>(split(text, ' ')[0]);
}

bool sysfs_exists(const fs::path& path);
/// The canonical path, or an empty one if `path` does not exist.
fs::path canonical_or_empty(const fs::path& path);
/// The entries of `folder` whose names start with `prefix`.
std::vector<fs::path> sorted_entries(const fs::path& folder, std::string_view prefix = "");

/// The address of the nearest PCI device at or above a sysfs device. Empty if there is none.
std::string pci_address_above(const fs::path& device);

}  // namespace headrace::tools::doctor
