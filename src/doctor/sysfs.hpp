// Reading the kernel's small files. None of these fails.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "text.hpp"

namespace headrace::checkup {

namespace fs = std::filesystem;

/// Trimmed, and empty if it cannot be read.
std::string text_of(const fs::path& file);

/// Its first word.
template <class Number>
std::optional<Number> number_in(const fs::path& file) {
  const std::string text = text_of(file);
  return parse_number<Number>(split(text, ' ')[0]);
}

bool is_there(const fs::path& path);
/// Empty if it does not exist.
fs::path resolved(const fs::path& path);
/// Sorted.
std::vector<fs::path> entries_of(const fs::path& folder, std::string_view prefix = "");

/// Of the nearest PCI device at or above one in sysfs; empty if there is none.
std::string pci_address_above(const fs::path& device);

}  // namespace headrace::checkup
