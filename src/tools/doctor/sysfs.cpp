#include "tools/doctor/sysfs.hpp"

#include <fnmatch.h>

#include <algorithm>

#include "util/files.hpp"

namespace headrace::tools::doctor {

std::string read_sysfs_text(const fs::path& file) {
  return std::string(trim(read_small_file(file).value_or("")));
}

bool sysfs_exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

fs::path canonical_or_empty(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored);
}

std::vector<fs::path> sorted_entries(const fs::path& folder, std::string_view prefix) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (entry->path().filename().native().starts_with(prefix)) entries.push_back(entry->path());
  }
  std::ranges::sort(entries);
  return entries;
}

std::string pci_address_above(const fs::path& device) {
  std::string address;
  for (const fs::path& part : canonical_or_empty(device)) {
    if (fnmatch("[0-9a-f]???*:??:??.[0-7]", part.c_str(), 0) == 0) address = part;
  }
  return address;
}

}  // namespace headrace::tools::doctor
