#include "foreign_checkpoints.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "fail.hpp"
#include "folder.hpp"
#include "manifest.hpp"
#include "names.hpp"
#include "objects.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;
using Names = std::vector<std::string>;

// Lightning's "lightning_logs/version_0/checkpoints/last.ckpt" lies this many folders down.
constexpr std::ptrdiff_t most_depth = 3;

// Of files that only checkpoints and models have.
constexpr std::array checkpoint_endings{".safetensors"sv,
                                        ".hrpack"sv,
                                        ".pt"sv,
                                        ".pth"sv,
                                        ".ckpt"sv,
                                        ".distcp"sv,
                                        ".keras"sv,
                                        ".gguf"sv,
                                        ".nemo"sv,
                                        ".pdparams"sv,
                                        ".pth.tar"sv,
                                        ".ocdbt"sv,
                                        manifest_name,
                                        "trainer_state.json"sv,
                                        "_checkpoint_metadata"sv,
                                        "latest_checkpointed_iteration.txt"sv};
// Datasets and logs have these endings too, so the path must also hold one of the words.
constexpr std::array general_endings{".bin"sv,  ".pkl"sv, ".pickle"sv,  ".npz"sv,   ".h5"sv,
                                     ".hdf5"sv, ".tar"sv, ".msgpack"sv, ".index"sv, ".zip"sv};
constexpr std::array checkpoint_words{"model"sv,      "weights"sv, "params"sv, "optim"sv, "state"sv,
                                      "checkpoint"sv, "ckpt"sv,    "step"sv,   "epoch"sv};
// Followed by a number, as in "checkpoint-500".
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
  return std::ranges::any_of(checkpoint_endings, ends) ||
         (std::ranges::any_of(general_endings, ends) &&
          std::ranges::any_of(checkpoint_words, holds));
}

// "step_500.png" is a picture, but a folder "step_500" is taken for a checkpoint whatever it holds.
bool is_numbered_checkpoint(const std::string& name) {
  return !step_of(name) && foreign_step_number(name) &&
         (name.find('.') == std::string::npos || is_checkpoint_file(name));
}

// Leaves out hidden folders, those that may not be listed, and the run's own steps.
void append_local_paths(Names& paths, const fs::path& run, const std::string& below) {
  std::error_code error;
  for (fs::directory_iterator entry(run / below, error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (name.starts_with('.') || (below.empty() && step_of(name))) continue;
    paths.push_back(below + name);
    std::error_code ignored;
    if (std::ranges::count(below, '/') < most_depth && entry->is_directory(ignored))
      append_local_paths(paths, run, below + name + '/');
  }
}

Names remote_paths(const fs::path& run, const Runtime& runtime) {
  Names paths;
  for (ListedObject& object : objects_in(run, ObjectSpace::Reach::all, runtime)) {
    const std::string& path = object.name;
    const bool is_hidden = path.starts_with('.') || path.find("/.") != std::string::npos;
    if (!is_hidden && !step_of(path.substr(0, path.find('/'))) &&
        std::ranges::count(path, '/') <= most_depth) {
      paths.push_back(std::move(object.name));
    }
  }
  return paths;
}

}  // namespace

void refuse_foreign_checkpoints(const fs::path& run, const Runtime& runtime) {
  if (is_url(run) && is_object(run, runtime))
    fail(ErrorKind::format, "{}: is an object, and not the folder of a run", shown(run));
  Names paths = is_url(run) ? remote_paths(run, runtime) : Names();
  if (!is_url(run)) append_local_paths(paths, run, "");
  std::erase_if(paths, [](const std::string& path) {
    return !is_checkpoint_file(path) && !is_numbered_checkpoint(path.substr(0, path.find('/')));
  });
  if (paths.empty()) return;
  if (const auto step = step_of(file_name_of(run))) {
    fail(ErrorKind::format, "{}: is one step, and not a run; give the folder above it, and step {}",
         shown(run), *step);
  }
  std::ranges::sort(paths);
  fail(ErrorKind::format,
       "{}: holds no step of a run, but holds what looks like a checkpoint: {}; give the folder "
       "that holds the steps, or an empty folder to start a new run",
       shown(run), format_names(paths));
}

Names later_foreign_checkpoints(const fs::path& run, std::uint64_t step, const Runtime& runtime) {
  Names names = names_if_any(run, runtime);
  std::erase_if(names, [&](const std::string& name) {
    return !is_numbered_checkpoint(name) || foreign_step_number(name) <= step;
  });
  return names;
}

}  // namespace headrace
