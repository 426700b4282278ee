#include "copier.hpp"

#include <algorithm>

#include "draft.hpp"
#include "durable.hpp"
#include "fail.hpp"
#include "manifest.hpp"
#include "objects.hpp"
#include "save.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using LeavesOut = std::function<bool(const fs::path& subfolder)>;

// A link to a file stands for the file, as in a model cache. One to a folder could be a loop.
Names files_below(const fs::path& folder, const LeavesOut& leaves_out) {
  Names names;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    std::error_code ignored;
    const fs::path name = entry->path().lexically_relative(folder);
    const bool is_file = !entry->is_directory(ignored);
    if (name.filename().native().starts_with(".headrace-") || (!is_file && leaves_out(name))) {
      entry.disable_recursion_pending();
    } else if (is_file) {
      names.push_back(name);
    } else if (entry->is_symlink(ignored)) {
      fail(ErrorKind::argument, "{}: is a link to a folder; copy that by itself",
           entry->path().string());
    }
  }
  if (error) throw system_failure(folder.string(), "list the folder", error.value());
  return names;
}

}  // namespace

void check_confined(const std::string& name, const fs::path& source) {
  const fs::path path(name);
  if (name.find('\0') == std::string::npos && path.is_relative() &&
      path == path.lexically_normal() && *path.begin() != ".." && name != ".") {
    return;
  }
  fail(ErrorKind::format, "{}: holds {}, which is no name for a file in a folder", shown(source),
       quote(name));
}

std::vector<std::string> names_to_copy(const fs::path& folder, const fs::path& destination,
                                       HiddenFolders hidden, const Runtime& runtime) {
  const fs::path output = real_path(destination).lexically_relative(real_path(anchored(folder)));
  const auto leaves_out = [&](const fs::path& subfolder) {
    fs::path above;
    return std::ranges::any_of(subfolder, [&](const fs::path& part) {
      above /= part;
      return above == output || (hidden == HiddenFolders::left_out && part.native()[0] == '.');
    });
  };
  Names names = is_url(folder) ? Names() : files_below(folder, leaves_out);
  if (is_url(folder)) {
    for (ListedObject& object : objects_in(folder, ObjectSpace::Reach::all, runtime)) {
      check_confined(object.name, folder);
      if (!leaves_out(fs::path(object.name).parent_path())) names.push_back(std::move(object.name));
    }
  }
  if (names.empty()) throw Error(ErrorKind::not_found, shown(folder) + ": holds no file", ENOENT);
  std::ranges::sort(names, {}, [](const std::string& name) {
    return std::pair(name.ends_with(".index.json") || name.ends_with(manifest_name), name);
  });
  return names;
}

Copier::Copier(const detail::Progress& progress)
    : context{runtime, tally, {}, {}, [this, &progress] { progress(moved() - before_, size_); }} {}

void Copier::write(const fs::path& destination, std::uint64_t size,
                   const std::function<void(Store&)>& fill) {
  if (std::error_code ignored; fs::is_other(destination, ignored)) {
    fail(ErrorKind::argument, "{}: is not a regular file, so it is not replaced",
         destination.string());
  }
  before_ = moved();
  size_ = size;
  make_folders(parent_of(destination));
  const auto draft = begin_draft(parent_of(destination), file_name_of(destination), context);
  const fs::path written = draft->new_file(destination);
  {
    const auto store = runtime.open(written, Opening::draft);
    fill(*store);
    store->sync();
  }
  draft->place(written, destination);
  sync_folder(parent_of(destination));
  mention_rivals(destination, context);
  ++files_;
}

void Copier::copy(Store& source, const fs::path& destination) {
  write(destination, source.traits().size,
        [&](Store& written) { relay.run(source, &written, context.poll); });
}

detail::Copied Copier::result() const {
  detail::Copied copied{relay.report(), files_};
  Report other = tally.report();
  if (other.bytes > 0) std::swap(copied.report, other);
  add_new(copied.report.fallbacks, other.fallbacks);
  return copied;
}

}  // namespace headrace
