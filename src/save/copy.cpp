// Copying files and folders between drives and servers.
#include "copier.hpp"
#include "durable.hpp"
#include "objects.hpp"

namespace headrace::detail {

namespace fs = std::filesystem;

bool names_url(const fs::path& location) { return is_url(location); }
std::filesystem::path path_inside(const std::filesystem::path& folder, std::string_view name) {
  return inside(folder, name);
}

std::string name_to_show(const fs::path& location) { return shown(location); }

Copied copy(const fs::path& source, const fs::path& destination, const Progress& progress) {
  const fs::path to = anchored(destination);
  check_writable(to);
  Copier copier(progress);
  const fs::path from = pinned(source, copier.runtime);
  if (const auto file = open_unless_folder(from, copier.runtime)) {
    const bool goes_inside = file_name_of(destination).empty() || is_folder(to, copier.runtime);
    if (goes_inside) check_confined(file_name_of(from), from);
    copier.copy(*file, goes_inside ? inside(to, file_name_of(from)) : to);
    return copier.result();
  }
  refuse_object(to, copier.runtime);
  for (const std::string& name : names_to_copy(from, to, HiddenFolders::taken, copier.runtime)) {
    copier.copy(*copier.runtime.open(inside(from, name)), inside(to, name));
  }
  return copier.result();
}

}  // namespace headrace::detail
