#include "errands.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "copy_sources.hpp"
#include "durable.hpp"
#include "entry_files.hpp"
#include "fail.hpp"
#include "folder.hpp"
#include "index.hpp"
#include "manifest.hpp"
#include "objects.hpp"
#include "shard.hpp"
#include "sniff.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

bool is_hidden(const fs::path& file) { return file.filename().native().starts_with('.'); }

// Links to folders are followed. One to a file is not, since a write replaces the link.
fs::path place_of(const fs::path& file) {
  return is_url(file) ? file : real_path(anchored(file).parent_path()) / file.filename();
}

class Planner {
 public:
  Planner(fs::path folder, Form form, const WriteContext& context)
      : folder_(std::move(folder)), form_(form), runtime_(context.runtime), tally_(context.tally) {}

  // With no index to say otherwise, a packed file keeps its name when it is packed again.
  void add_unlisted(const fs::path& from, const std::string& name) {
    const std::string original = original_name(name);
    add_shard(from, original, original == name ? packed_name(name) : name);
  }

  void add_index(const fs::path& index, Store& store) {
    for (const auto& [shard, tensors] : parse_index(read_listing(store), shown(index)))
      add_shard(inside(parent_of(index), shard), shard, packed_name(shard));
    check_confined(file_name_of(index), index);
    errands.push_back({index, inside(folder_, file_name_of(index))});
  }

  // Hidden folders are such as ".git", which holds every file once more. It takes "blobs" too to
  // make a Hugging Face cache, since a wrong guess would leave out the rest of the folder.
  void add_folder(fs::path folder) {
    if (std::error_code ignored; !is_url(folder) &&
                                 fs::is_directory(folder / "snapshots", ignored) &&
                                 fs::is_directory(folder / "blobs", ignored)) {
      folder = cached_snapshot(folder);
    }
    const auto names = names_to_copy(folder, folder_, HiddenFolders::left_out, runtime_);
    const Names all(names.begin(), names.end());
    const Names listed = listed_by_indexes(folder, all);
    refuse_two_models(folder, all);
    std::vector<std::string> left_out;
    for (const std::string& name : names) {
      const std::string plain(listed.contains(name) ? name : plain_name(name));
      const std::string original = listed.contains(plain) ? plain : original_name(name);
      if (original != name && all.contains(original)) {
        left_out.push_back(name);
      } else if (listed.contains(original)) {
        add_shard(inside(folder, name), original, packed_name(original));
      } else if (is_safetensors_name(original) && !is_hidden(name)) {
        add_unlisted(inside(folder, name), name);
      } else {
        errands.push_back({inside(folder, name), inside(folder_, name)});
      }
    }
    if (!left_out.empty()) {
      tally_.fallback({"shadowed",
                       fmt::format("Left out of {}, where a loader takes the plain file: {}.",
                                   shown(folder), format_names(left_out)),
                       "Remove the plain file if it is out of date."});
    }
    if (std::ranges::none_of(errands, &FileErrand::is_shard)) {
      throw Error(ErrorKind::not_found, shown(folder) + ": holds no safetensors or packed file",
                  ENOENT);
    }
  }

  std::vector<FileErrand> errands;

 private:
  void add_shard(const fs::path& from, const std::string& original, const std::string& packed) {
    if (form_ == Form::plain) return errands.push_back({from, inside(folder_, original), true});
    Names rivals{original, packed_name(original)};
    if (is_safetensors_name(original))
      rivals.insert(fs::path(original).replace_extension(packed_extension));
    rivals.erase(packed);
    for (const std::string& name : rivals) {
      const fs::path rival = inside(folder_, name);
      if (!is_taken(rival, runtime_)) continue;
      fail(ErrorKind::argument, "{}: exists, and would be loaded {}; pack into another folder",
           shown(rival),
           name == original ? "in place of its packed form" : "along with " + quote(packed));
    }
    errands.push_back({from, inside(folder_, packed), true});
  }

  // Packing or unpacking would change which of the two the folder loads as.
  void refuse_two_models(const fs::path& folder, const Names& names) const {
    const std::string plain(usual_model_name);
    const std::string whole = form_ == Form::packed ? plain : packed_name(plain);
    if (!names.contains(whole) || !names.contains(std::string(usual_index_name)) ||
        lists_shard(inside(folder, usual_index_name), plain, runtime_))
      return;
    fail(ErrorKind::argument,
         "{}: holds two models, {} and {}; remove one, or give one as the source", shown(folder),
         whole, usual_index_name);
  }

  // An index may give its shards any name.
  Names listed_by_indexes(const fs::path& folder, const Names& names) const {
    Names listed;
    for (const std::string& name : names) {
      if (!is_index_name(name) || is_hidden(name)) continue;
      const fs::path index = inside(folder, name);
      for (const auto& [shard, tensors] :
           parse_index(read_listing(*runtime_.open(index)), shown(index)))
        listed.insert((fs::path(name).parent_path() / shard).lexically_normal());
    }
    return listed;
  }

  const fs::path folder_;
  const Form form_;
  const Runtime& runtime_;
  Tally& tally_;
};

// Throws where two errands write one file, or one replaces what another reads.
void check_apart(const std::vector<FileErrand>& errands) {
  std::map<fs::path, const FileErrand*> writers;
  for (const FileErrand& errand : errands) {
    if (const auto [first, added] = writers.emplace(place_of(errand.to), &errand); !added) {
      fail(ErrorKind::argument, "{} and {} would both be written to {}; rename one",
           shown(first->second->from), shown(errand.from), shown(errand.to));
    }
  }
  for (const FileErrand& errand : errands) {
    const auto writer = writers.find(place_of(errand.from));
    if (writer == writers.end() || writer->second == &errand) continue;
    fail(ErrorKind::argument, "{}: would be replaced by {}; write into another folder",
         shown(errand.from), shown(writer->second->from));
  }
}

// That would put copies in the place of links, such as a run's to its other drives.
void refuse_itself(const fs::path& from, const fs::path& to) {
  if (!is_url(to) && real_path(anchored(from)) == real_path(to))
    fail(ErrorKind::argument, "{}: cannot be copied onto itself", shown(from));
}

}  // namespace

CopyPlan plan_copy(const fs::path& source, const fs::path& destination, const Runtime& runtime) {
  const fs::path to = anchored(destination);
  check_writable(to);
  const fs::path from = pinned(source, runtime);
  if (auto file = open_unless_folder(from, runtime)) {
    const bool goes_inside = file_name_of(destination).empty() || is_folder(to, runtime);
    if (goes_inside) check_confined(file_name_of(from), from);
    const fs::path target = goes_inside ? inside(to, file_name_of(from)) : to;
    refuse_itself(from, target);
    return {.errands = {{from, target}}, .opened = std::move(file)};
  }
  refuse_object(to, runtime);
  refuse_itself(from, to);
  CopyPlan plan{.root = to, .is_listed = true};
  for (const std::string& name : names_to_copy(from, to, HiddenFolders::taken, runtime))
    plan.errands.push_back({inside(from, name), inside(to, name)});
  check_apart(plan.errands);
  return plan;
}

CopyPlan plan_repack(const fs::path& source, const fs::path& destination, Form form,
                     const WriteContext& context) {
  const Runtime& runtime = context.runtime;
  const fs::path to = anchored(destination);
  check_writable(to);
  const fs::path from = pinned(source, runtime);
  auto file = open_unless_folder(from, runtime);
  const std::string start = file ? read_start(*file) : "";
  const bool is_shard = file && !looks_like_json(start);
  if (is_shard && !file_name_of(destination).empty() && !is_folder(to, runtime))
    return {.errands = {{from, to, true}}, .opened = std::move(file)};
  refuse_object(to, runtime);
  Planner planner(to, form, context);
  const bool is_listed = !file || looks_like_manifest(start);
  if (is_shard) {
    check_confined(file_name_of(from), from);
    planner.add_unlisted(from, file_name_of(from));
  } else if (!is_listed) {
    planner.add_index(from, *file);
  } else {
    planner.add_folder(file ? parent_of(anchored(from)) : from);
  }
  check_apart(planner.errands);
  return {std::move(planner.errands), is_shard ? std::nullopt : std::optional(to), is_listed};
}

}  // namespace headrace
