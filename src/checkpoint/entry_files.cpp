#include "checkpoint/entry_files.hpp"

#include <algorithm>

#include "format/digest.hpp"
#include "model/folder.hpp"
#include "model/shard.hpp"
#include "util/error.hpp"

namespace headrace::checkpoint {
namespace {

// A header with a digest holds the checksums of all tensors, so equal headers mean equal tensors.
bool hold_same_tensors(const storage::Location& one, const storage::Location& other,
                       storage::Backend& storage) {
  const auto header_of = [&](const storage::Location& file) {
    return model::read_file_header(*storage.open(file, storage::Opening::immutable)).text;
  };
  try {
    const std::string header = header_of(one);
    return format::verified_digest(header) && header == header_of(other);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::format && error.kind() != ErrorKind::checksum) throw;
    return false;
  }
}

// Whether this is the usual name of a folder's whole model, packed or not, or of its index.
bool is_usual_entry(std::string_view name) {
  return format::plain_name(name) == format::usual_model_name || name == format::usual_index_name;
}

std::string index_name_for(std::string_view name) { return std::string(name) + ".index.json"; }

}  // namespace

bool replaces_model(const storage::Location& saved, const storage::Location& shadowing) {
  const std::string name = saved.name();
  return is_usual_entry(name) || shadowing.name() == index_name_for(format::plain_name(name));
}

bool lists_shard(const storage::Location& index, const std::string& shard,
                 storage::Backend& storage) {
  return model::read_listing(index, storage).find('"' + shard + '"') != std::string::npos;
}

std::vector<storage::Location> files_shadowing(const storage::Location& saved,
                                               storage::Backend& storage) {
  const std::string name = saved.name();
  const std::string original = format::original_name(name);
  const std::string own_index = index_name_for(original);
  std::vector<std::string_view> earlier;
  if (const auto* entry = std::ranges::find(model::entry_names, name);
      entry != model::entry_names.end()) {
    earlier.assign(model::entry_names.begin(), entry);
  } else if (format::is_safetensors_name(original)) {
    earlier = {own_index, original};
    std::erase(earlier, name);
  }
  std::vector<storage::Location> files;
  // If the first name were removed first, an even older model could show for a moment.
  std::ranges::reverse(earlier);
  for (const std::string_view each : earlier) {
    storage::Location file = saved.parent() / each;
    const bool is_other_form = format::original_name(each) == original;
    if (!storage.exists(file) || (is_other_form && hold_same_tensors(saved, file, storage)))
      continue;
    if (each != own_index || !lists_shard(file, original, storage))
      files.push_back(std::move(file));
  }
  return files;
}

void remove_durably(const std::vector<storage::Location>& files, storage::Backend& storage) {
  for (const storage::Location& file : files) {
    storage.remove(file);
    storage.sync_folder(file.parent());
  }
}

void make_entry_file(const storage::Location& saved, const WriteContext& context) {
  storage::Backend& storage = context.storage();
  auto replaced = files_shadowing(saved, storage);
  std::erase_if(replaced,
                [&](const storage::Location& file) { return !replaces_model(saved, file); });
  remove_durably(replaced, storage);
  const storage::Location marker = saved.parent() / model::copy_marker_name;
  if (is_usual_entry(saved.name()) && storage.exists(marker)) remove_durably({marker}, storage);
  report_shadowing_files(saved, context);
}

void report_shadowing_files(const storage::Location& saved, const WriteContext& context) {
  std::vector<storage::Location> files = files_shadowing(saved, context.storage());
  // Some loaders, such as vLLM's, prefer the index to a whole file.
  const storage::Location index = saved.parent() / format::usual_index_name;
  if (saved.name() == format::usual_model_name && context.storage().exists(index))
    files.push_back(index);
  // transformers reads no packed file, and falls back to its older format.
  const storage::Location pickle = saved.parent() / "pytorch_model.bin";
  if (context.codec && std::ranges::count(model::entry_names, saved.name()) > 0 &&
      context.storage().exists(pickle))
    files.push_back(pickle);
  for (const storage::Location& file : files) {
    context.report_builder.fallback(
        {"shadowed",
         fmt::format("{} also holds {}, which a loader may take in place of this save.",
                     saved.parent().redacted(), file.name()),
         "Remove it if it is out of date."});
  }
}

}  // namespace headrace::checkpoint
