#include "tools/copy/copy_plan.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/entry_files.hpp"
#include "format/manifest.hpp"
#include "format/shard_index.hpp"
#include "format/sniff.hpp"
#include "model/folder.hpp"
#include "model/shard.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace headrace::tools::copy {
namespace {

namespace fs = std::filesystem;
using NameSet = std::set<std::string>;
using IsExcluded = std::function<bool(const fs::path& subfolder)>;

// Walks a drive's folders. A link to a file stands for the file, as in a model cache.
// A link to a folder could be a loop.
void add_files_below(const fs::path& top, const fs::path& subfolder, const IsExcluded& is_excluded,
                     std::vector<std::string>& names) {
  std::error_code error;
  for (const fs::directory_entry& entry : entries_of(top / subfolder, error)) {
    std::error_code ignored;
    const fs::path name = subfolder / entry.path().filename();
    const bool is_file = !entry.is_directory(ignored);
    if (name.filename().native().starts_with(".headrace-") || (!is_file && is_excluded(name)))
      continue;
    if (is_file) {
      names.push_back(name);
    } else if (entry.is_symlink(ignored)) {
      fail(ErrorKind::argument, "{}: is a link to a folder; copy that by itself",
           entry.path().string());
    } else {
      add_files_below(top, name, is_excluded, names);
    }
  }
  // A run may drop a step at any time.
  if (error && (subfolder.empty() || error.value() != ENOENT))
    throw system_failure((top / subfolder).string(), "list the folder", error.value());
}

// Throws unless a name that a server chose stays within a folder.
void check_confined(const std::string& name, const storage::Location& source) {
  const fs::path path(name);
  if (name.find('\0') == std::string::npos && path.is_relative() &&
      path == path.lexically_normal() && *path.begin() != ".." && name != ".") {
    return;
  }
  fail(ErrorKind::format, "{}: holds {}, which is no name for a file in a folder",
       source.redacted(), quote(name));
}

enum class HiddenFolders : std::uint8_t { taken, left_out };

// The sorted names of all files below `folder`, without `destination` if that lies below it.
// Throws if there is no file, or if an unfinished copy has written to the folder.
std::vector<std::string> names_to_copy(const storage::Location& folder,
                                       const storage::Location& destination, HiddenFolders hidden,
                                       storage::Backend& storage) {
  const fs::path output = fs::path(destination.canonical().text())
                              .lexically_relative(folder.absolute().canonical().text());
  const auto is_excluded = [&](const fs::path& subfolder) {
    fs::path above;
    return std::ranges::any_of(subfolder, [&](const fs::path& component) {
      above /= component;
      return above == output || (hidden == HiddenFolders::left_out && component.native()[0] == '.');
    });
  };
  std::vector<std::string> names;
  if (!folder.is_local()) {
    for (storage::ListEntry& object : storage.list(folder, storage::ListDepth::recursive)) {
      check_confined(object.name, folder);
      if (!is_excluded(fs::path(object.name).parent_path()))
        names.push_back(std::move(object.name));
    }
  } else {
    add_files_below(folder.path(), "", is_excluded, names);
  }
  if (names.empty())
    throw Error(ErrorKind::not_found, folder.redacted() + ": holds no file", ENOENT);
  for (const std::string& name : names) {
    if (fs::path(name).filename() == model::copy_marker_name)
      model::fail_unfinished_copy((folder / name).parent());
  }
  std::ranges::sort(names);
  return names;
}

bool is_hidden(const fs::path& file) { return file.filename().native().starts_with('.'); }

// The name that a write to `file` replaces. Links to folders are followed. A link to a file is not,
// since a write replaces the link itself.
storage::Location replaced_by_writing(const storage::Location& file) {
  return file.is_local() ? file.absolute().parent().canonical() / file.name() : file;
}

// Lists the files that `pack` or `unpack` writes into one folder.
class RepackPlanner {
 public:
  RepackPlanner(storage::Location folder, FileForm form, const checkpoint::WriteContext& context)
      : folder_(std::move(folder)),
        form_(form),
        storage_(context.storage()),
        report_builder_(context.report_builder) {}

  // With no index to say otherwise, a packed file keeps its name when it is packed again.
  void add_unlisted(const storage::Location& from, const std::string& name) {
    const std::string original = format::original_name(name);
    add_shard(from, original, original == name ? format::packed_name(name) : name);
  }

  void add_index(const storage::Location& index, storage::Store& store) {
    for (const auto& [shard, tensors] :
         format::parse_index(model::read_listing(store), index.redacted()))
      add_shard(index.parent() / shard, shard, format::packed_name(shard));
    check_confined(index.name(), index);
    copies.push_back({index, folder_ / index.name()});
  }

  // Hidden folders are left out, such as ".git", which holds every file once more. A folder counts
  // as a Hugging Face cache only if it has "blobs" too, since a wrong guess would leave out files.
  void add_folder(storage::Location folder) {
    if (fs::is_directory(model::local_status(folder / "snapshots")) &&
        storage_.is_folder(folder / "blobs")) {
      folder = model::cached_hub_snapshot(folder, storage_);
    }
    const auto names = names_to_copy(folder, folder_, HiddenFolders::left_out, storage_);
    const NameSet all(names.begin(), names.end());
    const NameSet listed = listed_by_indexes(folder, all);
    refuse_two_models(folder, all);
    std::vector<std::string> left_out;
    for (const std::string& name : names) {
      const std::string plain(listed.contains(name) ? name : format::plain_name(name));
      const std::string original = listed.contains(plain) ? plain : format::original_name(name);
      if (original != name && all.contains(original)) {
        left_out.push_back(name);
      } else if (listed.contains(original)) {
        add_shard(folder / name, original, format::packed_name(original));
      } else if (format::is_safetensors_name(original) && !is_hidden(name)) {
        add_unlisted(folder / name, name);
      } else {
        copies.push_back({folder / name, folder_ / name});
      }
    }
    if (!left_out.empty()) {
      report_builder_.fallback(
          {"shadowed",
           fmt::format("Left out of {}, where a loader takes the plain file: {}.",
                       folder.redacted(), format_names(left_out)),
           "Remove the plain file if it is out of date."});
    }
    if (std::ranges::none_of(copies, &FileCopy::is_shard)) {
      throw Error(ErrorKind::not_found, folder.redacted() + ": holds no safetensors or packed file",
                  ENOENT);
    }
  }

  std::vector<FileCopy> copies;

 private:
  void add_shard(const storage::Location& from, const std::string& original,
                 const std::string& packed) {
    if (form_ == FileForm::plain) return copies.push_back({from, folder_ / original, true});
    NameSet other_forms{original, format::packed_name(original)};
    if (format::is_safetensors_name(original))
      other_forms.insert(fs::path(original).replace_extension(format::packed_extension));
    other_forms.erase(packed);
    for (const std::string& name : other_forms) {
      const storage::Location other_form = folder_ / name;
      if (!storage_.exists(other_form)) continue;
      fail(ErrorKind::argument, "{}: exists, and would be loaded {}; pack into another folder",
           other_form.redacted(),
           name == original ? "in place of its packed form" : "along with " + quote(packed));
    }
    copies.push_back({from, folder_ / packed, true});
  }

  // Throws if the folder holds both a whole model and a sharded one. Packing or unpacking would
  // change which of the two it loads as.
  void refuse_two_models(const storage::Location& folder, const NameSet& names) const {
    const std::string plain(format::usual_model_name);
    const std::string index(format::usual_index_name);
    const std::string whole = form_ == FileForm::packed ? plain : format::packed_name(plain);
    if (!names.contains(whole) || !names.contains(index) ||
        checkpoint::lists_shard(folder / index, plain, storage_))
      return;
    fail(ErrorKind::argument,
         "{}: holds two models, {} and {}; remove one, or give one as the source",
         folder.redacted(), whole, index);
  }

  // The shards that the folder's indexes list, which may have any name.
  NameSet listed_by_indexes(const storage::Location& folder, const NameSet& names) const {
    NameSet listed;
    for (const std::string& name : names) {
      if (!format::is_index_name(name) || is_hidden(name)) continue;
      const storage::Location index = folder / name;
      for (const auto& [shard, tensors] :
           format::parse_index(model::read_listing(index, storage_), index.redacted()))
        listed.insert((fs::path(name).parent_path() / shard).lexically_normal());
    }
    return listed;
  }

  const storage::Location folder_;
  const FileForm form_;
  storage::Backend& storage_;
  engine::ReportBuilder& report_builder_;
};

// Throws where two copies write one file, or one replaces what another reads.
void check_no_conflicts(const std::vector<FileCopy>& copies) {
  std::map<storage::Location, const FileCopy*> writers;
  for (const FileCopy& copy : copies) {
    if (const auto [first, added] = writers.emplace(replaced_by_writing(copy.to), &copy); !added) {
      fail(ErrorKind::argument, "{} and {} would both be written to {}; rename one",
           first->second->from.redacted(), copy.from.redacted(), copy.to.redacted());
    }
  }
  for (const FileCopy& copy : copies) {
    const auto writer = writers.find(replaced_by_writing(copy.from));
    if (writer == writers.end() || writer->second == &copy) continue;
    fail(ErrorKind::argument, "{}: would be replaced by {}; write into another folder",
         copy.from.redacted(), writer->second->from.redacted());
  }
}

// Copying a folder onto itself would replace links by files, such as a run's links to other drives.
// In a bucket, it would remove the index before reading it.
void refuse_itself(const storage::Location& from, const storage::Location& to) {
  if (from.absolute().canonical() == to.canonical())
    fail(ErrorKind::argument, "{}: cannot be copied onto itself", from.redacted());
}

// The files of the same folder that a loader takes in place of this entry file in PyTorch's format.
// Empty for any other name.
std::vector<std::string> preferred_to_pickle(std::string_view name) {
  std::vector<std::string> names;
  for (const std::string stem : {"pytorch_model", "diffusion_pytorch_model", "adapter_model"}) {
    const std::string whole = stem + ".bin";
    if (name != whole && name != whole + ".index.json") continue;
    const std::string safe = stem + std::string(format::safetensors_extension);
    names = {safe, safe + ".index.json", format::packed_name(safe)};
    if (stem == "pytorch_model") names.assign(model::entry_names.begin(), model::entry_names.end());
    if (name != whole) names.push_back(whole);
  }
  return names;
}

// Throws if the destination would go on loading its older weights, beside the copy's other files.
// They are not removed, since they may be the same model in a better format.
void refuse_hidden_pickles(const std::vector<FileCopy>& copies, storage::Backend& storage) {
  std::set<storage::Location> written;
  for (const FileCopy& copy : copies) written.insert(copy.to);
  for (const FileCopy& copy : copies) {
    const std::vector<std::string> preferred = preferred_to_pickle(copy.to.name());
    const auto is_written = [&](const auto& name) {
      return written.contains(copy.to.parent() / name);
    };
    if (std::ranges::any_of(preferred, is_written)) continue;
    for (const std::string& name : preferred) {
      if (!storage.exists(copy.to.parent() / name)) continue;
      fail(ErrorKind::argument,
           "{}: would be loaded in place of the new {}; remove it, or copy into another folder",
           (copy.to.parent() / name).redacted(), copy.to.name());
    }
  }
}

}  // namespace

bool takes_file_inside(const storage::Location& destination, storage::Backend& storage) {
  return destination.names_folder() || storage.is_folder(destination.absolute());
}

CopyPlan plan_copy(const storage::Location& source, const storage::Location& destination,
                   storage::Backend& storage) {
  const storage::Location to = destination.absolute();
  to.check_writable();
  const storage::Location from = storage.resolve(source);
  if (auto file = model::open_unless_folder(from, storage)) {
    const bool goes_inside = takes_file_inside(destination, storage);
    if (goes_inside) check_confined(from.name(), from);
    const storage::Location target = goes_inside ? to / from.name() : to;
    refuse_itself(from, target);
    return {.copies = {{from, target}}, .opened = std::move(file)};
  }
  storage.check_not_shadowed(to);
  refuse_itself(from, to);
  CopyPlan plan{.root = to, .is_listed = true};
  for (const std::string& name : names_to_copy(from, to, HiddenFolders::taken, storage))
    plan.copies.push_back({from / name, to / name});
  check_no_conflicts(plan.copies);
  refuse_hidden_pickles(plan.copies, storage);
  return plan;
}

CopyPlan plan_repack(const storage::Location& source, const storage::Location& destination,
                     FileForm form, const checkpoint::WriteContext& context) {
  storage::Backend& storage = context.storage();
  const storage::Location to = destination.absolute();
  to.check_writable();
  const storage::Location from = storage.resolve(source);
  auto file = model::open_unless_folder(from, storage);
  const std::string start = file ? model::read_start(*file) : "";
  const bool is_shard = file && !format::looks_like_json(start);
  if (is_shard && !takes_file_inside(destination, storage))
    return {.copies = {{from, to, true}}, .opened = std::move(file)};
  storage.check_not_shadowed(to);
  RepackPlanner planner(to, form, context);
  const bool is_listed = !file || format::looks_like_manifest(start);
  if (is_shard) {
    check_confined(from.name(), from);
    planner.add_unlisted(from, from.name());
  } else if (!is_listed) {
    planner.add_index(from, *file);
  } else {
    planner.add_folder(file ? from.absolute().parent() : from);
  }
  check_no_conflicts(planner.copies);
  return {std::move(planner.copies), is_shard ? std::nullopt : std::optional(to), is_listed};
}

}  // namespace headrace::tools::copy
