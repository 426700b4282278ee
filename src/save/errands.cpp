#include "errands.hpp"

#include <algorithm>
#include <set>

#include "copier.hpp"
#include "durable.hpp"
#include "fail.hpp"
#include "folder.hpp"
#include "index.hpp"
#include "manifest.hpp"
#include "objects.hpp"
#include "shard.hpp"
#include "sniff.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// The name of a safetensors file, from that of either form of it.
std::string original_name(std::string_view name) {
  const std::string plain(plain_name(name));
  return plain == name || plain.ends_with(".safetensors") ? plain : plain + ".safetensors";
}

bool is_hidden(const fs::path& name) {
  return std::ranges::any_of(name, [](const fs::path& part) { return part.native()[0] == '.'; });
}

class Planner {
 public:
  Planner(fs::path folder, Form form, const Runtime& runtime)
      : folder_(std::move(folder)), form_(form), runtime_(runtime) {}

  void add_shard(const fs::path& from, const std::string& name) {
    const fs::path plain = inside(folder_, name);
    if (form_ == Form::plain) return errands.push_back({from, plain, true});
    if (is_url(plain) ? is_object(plain, runtime_) : is_taken(plain)) {
      fail(ErrorKind::argument,
           "{}: exists, and would be loaded in place of its packed form; pack into another folder",
           shown(plain));
    }
    errands.push_back({from, inside(folder_, packed_name(name)), true});
  }

  void add_index(const fs::path& index, Store& store) {
    for (const auto& [shard, tensors] : parse_index(read_listing(store), shown(index)))
      add_shard(inside(parent_of(index), shard), shard);
    check_confined(file_name_of(index), index);
    errands.push_back({index, inside(folder_, file_name_of(index))});
  }

  // Hidden folders are such as ".git", which holds every file once more.
  void add_folder(fs::path folder) {
    if (std::error_code ignored; !is_url(folder) &&
                                 fs::is_directory(folder / "snapshots", ignored) &&
                                 fs::is_directory(folder / "blobs", ignored)) {
      folder = parent_of(model_files_in(folder, runtime_).front());
    }
    const auto names = names_to_copy(folder, runtime_);
    const std::set<std::string> all(names.begin(), names.end());
    for (const std::string& name : names) {
      const std::string original = original_name(name);
      const bool is_twin = original != name && all.contains(original);
      if (is_twin || is_hidden(fs::path(name).parent_path())) continue;
      if (original.ends_with(".safetensors") && !is_hidden(name)) {
        add_shard(inside(folder, name), original);
      } else {
        errands.push_back({inside(folder, name), inside(folder_, name)});
      }
    }
    if (std::ranges::none_of(errands, &Errand::is_shard)) {
      throw Error(ErrorKind::not_found, shown(folder) + ": holds no safetensors or packed file",
                  ENOENT);
    }
  }

  std::vector<Errand> errands;

 private:
  const fs::path folder_;
  const Form form_;
  const Runtime& runtime_;
};

}  // namespace

std::vector<Errand> errands_for(const fs::path& source, const fs::path& destination, Form form,
                                const Runtime& runtime) {
  const fs::path to = anchored(destination);
  check_writable(to);
  const fs::path from = pinned(source, runtime);
  const auto file = open_unless_folder(from, runtime);
  const std::string start = file ? read_start(*file) : "";
  const bool is_shard = file && !looks_like_json(start);
  if (is_shard && !file_name_of(destination).empty() && !is_folder(to, runtime))
    return {{from, to, true}};
  refuse_object(to, runtime);
  Planner planner(to, form, runtime);
  if (is_shard) {
    check_confined(file_name_of(from), from);
    planner.add_shard(from, original_name(file_name_of(from)));
  } else if (file && !looks_like_manifest(start)) {
    planner.add_index(from, *file);
  } else {
    planner.add_folder(file ? parent_of(from) : from);
  }
  return std::move(planner.errands);
}

}  // namespace headrace
