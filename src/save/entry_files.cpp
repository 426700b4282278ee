#include "entry_files.hpp"

#include <algorithm>

#include "durable.hpp"
#include "fail.hpp"
#include "folder.hpp"
#include "objects.hpp"
#include "seal.hpp"
#include "shard.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// A sealed header holds the checksums of all tensors, so equal headers mean equal tensors.
bool hold_same_tensors(const fs::path& one, const fs::path& other, const Runtime& runtime) {
  try {
    const std::string header = read_front(*runtime.open(one), nullptr).text;
    return intact_seal(header) && header == read_front(*runtime.open(other), nullptr).text;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::format && error.kind() != ErrorKind::checksum) throw;
    return false;
  }
}

}  // namespace

bool lists_shard(const fs::path& index, const std::string& shard, const Runtime& runtime) {
  return read_listing(*runtime.open(index)).find('"' + shard + '"') != std::string::npos;
}

bool replaces_model(const fs::path& saved, const fs::path& shadowing) {
  const std::string name = file_name_of(saved);
  return plain_name(name) == usual_model_name || name == usual_index_name ||
         file_name_of(shadowing) == std::string(plain_name(name)) + ".index.json";
}

std::vector<fs::path> files_shadowing(const fs::path& saved, const Runtime& runtime) {
  const std::string name = file_name_of(saved);
  const std::string original = original_name(name);
  const std::string own_index = original + ".index.json";
  std::vector<std::string_view> earlier;
  if (const auto* entry = std::ranges::find(entry_names, name); entry != entry_names.end()) {
    earlier.assign(entry_names.begin(), entry);
  } else if (is_safetensors_name(original)) {
    earlier = {own_index, original};
    std::erase(earlier, name);
  }
  std::vector<fs::path> files;
  // If the first name went first, an even older model could show for a moment.
  std::ranges::reverse(earlier);
  for (const std::string_view each : earlier) {
    fs::path path = inside(parent_of(saved), each);
    const bool is_twin = original_name(each) == original;
    if (!is_taken(path, runtime) || (is_twin && hold_same_tensors(saved, path, runtime))) continue;
    if (each != own_index || !lists_shard(path, original, runtime))
      files.push_back(std::move(path));
  }
  return files;
}

void retire(const std::vector<fs::path>& files, const Runtime& runtime) {
  for (const fs::path& file : files) {
    remove_file(file, runtime);
    sync_folder(parent_of(file));
  }
}

void report_rivals(const fs::path& saved, const WriteContext& context) {
  std::vector<fs::path> rivals = files_shadowing(saved, context.runtime);
  // vLLM, for one, takes the index first.
  const fs::path index = inside(parent_of(saved), usual_index_name);
  if (file_name_of(saved) == usual_model_name && is_taken(index, context.runtime))
    rivals.push_back(index);
  // transformers reads no packed file, and falls back to its older format.
  if (const fs::path pickle = inside(parent_of(saved), "pytorch_model.bin");
      context.codec && std::ranges::count(entry_names, file_name_of(saved)) > 0 &&
      is_taken(pickle, context.runtime))
    rivals.push_back(pickle);
  for (const fs::path& rival : rivals) {
    context.tally.fallback(
        {"shadowed",
         fmt::format("{} also holds {}, which a loader may take in place of this save.",
                     shown(parent_of(saved)), file_name_of(rival)),
         "Remove it if it is out of date."});
  }
}

}  // namespace headrace
