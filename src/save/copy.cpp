// Copying files and folders between drives and servers.
#include <algorithm>

#include "draft.hpp"
#include "durable.hpp"
#include "fail.hpp"
#include "headrace/detail/objects.hpp"
#include "manifest.hpp"
#include "objects.hpp"
#include "relay.hpp"
#include "save.hpp"

namespace headrace::detail {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// A link to a file stands for the file, as in a model cache. One to a folder could be a loop.
Names files_below(const fs::path& folder) {
  Names names;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    std::error_code ignored;
    if (entry->path().filename().native().starts_with(".headrace-")) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory(ignored)) {
      names.push_back(entry->path().lexically_relative(folder));
    } else if (entry->is_symlink(ignored)) {
      fail(ErrorKind::argument, "{}: is a link to a folder; copy that by itself",
           entry->path().string());
    }
  }
  if (error) throw system_failure(folder.string(), "list the folder", error.value());
  return names;
}

// A server chose the name.
void check_confined(const std::string& name, const fs::path& source) {
  const fs::path path(name);
  if (name.find('\0') == std::string::npos && path.is_relative() &&
      path == path.lexically_normal() && *path.begin() != ".." && name != ".") {
    return;
  }
  fail(ErrorKind::format, "{}: holds {}, which is no name for a file in a folder", shown(source),
       quote(name));
}

Names names_to_copy(const fs::path& folder, const Runtime& runtime) {
  Names names = is_url(folder) ? Names() : files_below(folder);
  if (is_url(folder)) {
    for (ListedObject& object : objects_in(folder, ObjectSpace::Reach::all, runtime)) {
      check_confined(object.name, folder);
      names.push_back(std::move(object.name));
    }
  }
  if (names.empty()) throw Error(ErrorKind::not_found, shown(folder) + ": holds no file", ENOENT);
  std::ranges::sort(names, {}, [](const std::string& name) {
    return std::pair(name.ends_with(".index.json") || name.ends_with(manifest_name), name);
  });
  return names;
}

class Copier {
 public:
  explicit Copier(const Progress& progress) : progress_(progress) {}

  void copy(Store& source, const fs::path& destination) {
    if (std::error_code ignored; fs::is_other(destination, ignored)) {
      fail(ErrorKind::argument, "{}: is not a regular file, so it is not replaced",
           destination.string());
    }
    before_ = relay_.bytes_read();
    size_ = source.traits().size;
    make_folders(parent_of(destination));
    mention_rivals(destination, context_);
    const auto draft = begin_draft(parent_of(destination), file_name_of(destination), context_);
    const fs::path part = draft->new_file(destination);
    {
      const auto written = runtime.open(part, Opening::draft);
      relay_.run(source, written.get(), context_.poll);
      written->sync();
    }
    draft->place(part, destination);
    sync_folder(parent_of(destination));
    ++files_;
  }

  Copied result() const {
    Copied copied{relay_.report(), files_};
    for (const Reason& reason : tally_.report().fallbacks)
      copied.report.fallbacks.push_back(reason);
    return copied;
  }

  Runtime& runtime = Engine::shared().runtime();

 private:
  const Progress& progress_;
  Relay relay_{runtime};
  Tally tally_;
  std::uint64_t before_ = 0;
  std::uint64_t size_ = 0;
  std::size_t files_ = 0;
  const WriteContext context_{
      runtime, tally_, {}, {}, [this] { progress_(relay_.bytes_read() - before_, size_); }};
  const PollScope scope_{context_.poll};
};

}  // namespace

bool names_url(const fs::path& location) { return is_url(location); }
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
  for (const std::string& name : names_to_copy(from, copier.runtime)) {
    copier.copy(*copier.runtime.open(inside(from, name)), inside(to, name));
  }
  return copier.result();
}

}  // namespace headrace::detail
