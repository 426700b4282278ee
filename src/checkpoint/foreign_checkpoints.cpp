#include "checkpoint/foreign_checkpoints.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "format/format.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::checkpoint {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;
using Names = std::vector<std::string>;

// Lightning's "lightning_logs/version_0/checkpoints/last.ckpt" lies this many folders down.
constexpr std::ptrdiff_t max_search_depth = 3;

// Name endings that only checkpoints and models have, beside those of Headrace's own formats.
constexpr std::array checkpoint_endings{".pt"sv,
                                        ".pth"sv,
                                        ".ckpt"sv,
                                        ".distcp"sv,
                                        ".keras"sv,
                                        ".gguf"sv,
                                        ".nemo"sv,
                                        ".pdparams"sv,
                                        ".pth.tar"sv,
                                        ".ocdbt"sv,
                                        format::manifest_name,
                                        "trainer_state.json"sv,
                                        "_checkpoint_metadata"sv,
                                        "latest_checkpointed_iteration.txt"sv};
// Datasets and logs have these endings too, so the path must also hold one of the words.
constexpr std::array general_endings{".bin"sv,  ".pkl"sv, ".pickle"sv,  ".npz"sv,   ".h5"sv,
                                     ".hdf5"sv, ".tar"sv, ".msgpack"sv, ".index"sv, ".zip"sv};
constexpr std::array checkpoint_words{"model"sv,      "weights"sv, "params"sv, "optim"sv, "state"sv,
                                      "checkpoint"sv, "ckpt"sv,    "step"sv,   "epoch"sv};
// Prefixes that name a checkpoint if a number follows, as in "checkpoint-500".
constexpr std::array checkpoint_stems{"checkpoint"sv, "ckpt"sv, "global_step"sv, "step"sv,
                                      "iter"sv};

// The number in a name such as "global_step500" or "step_500.pt".
std::optional<std::uint64_t> foreign_step_number(std::string_view name) {
  for (const std::string_view stem : checkpoint_stems) {
    if (!name.starts_with(stem)) continue;
    const std::size_t at = name.find_first_not_of("-_=", stem.size());
    std::uint64_t number = 0;
    if (at != std::string_view::npos &&
        std::from_chars(name.begin() + at, name.end(), number).ec == std::errc()) {
      return number;
    }
  }
  return std::nullopt;
}

bool is_checkpoint_file(std::string_view path) {
  const std::string text = lower_case(path);
  const auto ends = [&](std::string_view ending) { return text.ends_with(ending); };
  const auto holds = [&](std::string_view word) { return text.find(word) != std::string::npos; };
  return format::is_model_file_name(text) || std::ranges::any_of(checkpoint_endings, ends) ||
         (std::ranges::any_of(general_endings, ends) &&
          std::ranges::any_of(checkpoint_words, holds));
}

// "step_500.png" is a picture, but a folder "step_500" is taken for a checkpoint whatever it holds.
bool is_numbered_checkpoint(const std::string& name) {
  return !format::step_of(name) && foreign_step_number(name) &&
         (name.find('.') == std::string::npos || is_checkpoint_file(name));
}

// Walks a drive's folders, links included. It leaves out hidden folders, those that may not be
// listed, and the run's own steps.
void append_local_paths(Names& paths, const fs::path& run, const std::string& below) {
  std::error_code error;
  for (fs::directory_iterator entry(run / below, error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (name.starts_with('.') || (below.empty() && format::step_of(name))) continue;
    paths.push_back(below + name);
    std::error_code ignored;
    if (std::ranges::count(below, '/') < max_search_depth && entry->is_directory(ignored))
      append_local_paths(paths, run, below + name + '/');
  }
}

Names remote_paths(const storage::Location& run, storage::Backend& storage) {
  Names paths;
  for (storage::ListEntry& object : storage.list(run, storage::ListDepth::recursive)) {
    const std::string& path = object.name;
    const bool is_hidden = path.starts_with('.') || path.find("/.") != std::string::npos;
    if (!is_hidden && !format::step_of(path.substr(0, path.find('/'))) &&
        std::ranges::count(path, '/') <= max_search_depth) {
      paths.push_back(std::move(object.name));
    }
  }
  return paths;
}

}  // namespace

void refuse_foreign_checkpoints(const storage::Location& run, storage::Backend& storage) {
  Names paths;
  if (run.is_local()) {
    append_local_paths(paths, run.path(), "");
  } else if (storage.exists(run)) {
    fail(ErrorKind::format, "{}: is an object, and not the folder of a run", run.redacted());
  } else {
    paths = remote_paths(run, storage);
  }
  std::erase_if(paths, [](const std::string& path) {
    return !is_checkpoint_file(path) && !is_numbered_checkpoint(path.substr(0, path.find('/')));
  });
  if (paths.empty()) return;
  if (const auto step = format::step_of(run.name())) {
    fail(ErrorKind::format, "{}: is one step, and not a run; give the folder above it, and step {}",
         run.redacted(), *step);
  }
  std::ranges::sort(paths);
  fail(ErrorKind::format,
       "{}: holds no step of a run, but holds what looks like a checkpoint: {}; give the folder "
       "that holds the steps, or an empty folder to start a new run",
       run.redacted(), format_names(paths));
}

Names later_foreign_checkpoints(const storage::Location& run, std::uint64_t step,
                                storage::Backend& storage) {
  Names names = storage.names_if_any(run);
  std::erase_if(names, [&](const std::string& name) {
    return !is_numbered_checkpoint(name) || foreign_step_number(name) <= step;
  });
  return names;
}

}  // namespace headrace::checkpoint
