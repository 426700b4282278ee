// Copying files and folders between drives and servers.
#include "copier.hpp"
#include "durable.hpp"
#include "errands.hpp"
#include "fail.hpp"
#include "objects.hpp"

namespace headrace::detail {

namespace fs = std::filesystem;

namespace {

// That would put copies in the place of links, such as a run's to its other drives.
void refuse_itself(const fs::path& from, const fs::path& to) {
  if (!is_url(to) && real_path(anchored(from)) == real_path(to))
    fail(ErrorKind::argument, "{}: cannot be copied onto itself", shown(from));
}

}  // namespace

Copied copy(const fs::path& source, const fs::path& destination, const Progress& progress) {
  const fs::path to = anchored(destination);
  check_writable(to);
  Copier copier(progress);
  const fs::path from = pinned(source, copier.runtime);
  if (const auto file = open_unless_folder(from, copier.runtime)) {
    const bool goes_inside = file_name_of(destination).empty() || is_folder(to, copier.runtime);
    if (goes_inside) check_confined(file_name_of(from), from);
    const fs::path target = goes_inside ? inside(to, file_name_of(from)) : to;
    refuse_itself(from, target);
    copier.copy(*file, target);
    return copier.result();
  }
  refuse_object(to, copier.runtime);
  refuse_itself(from, to);
  std::vector<FileErrand> errands;
  for (const std::string& name : names_to_copy(from, to, HiddenFolders::taken, copier.runtime))
    errands.push_back({inside(from, name), inside(to, name)});
  check_apart(errands);
  for (const FileErrand& errand : errands)
    copier.copy(*copier.runtime.open(errand.from), errand.to);
  return copier.result();
}

}  // namespace headrace::detail
