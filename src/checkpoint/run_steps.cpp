#include "checkpoint/run_steps.hpp"

#include <algorithm>
#include <limits>
#include <ranges>
#include <set>

#include "format/manifest.hpp"
#include "format/names.hpp"
#include "model/folder.hpp"
#include "model/shard.hpp"
#include "node/mounts.hpp"
#include "util/error.hpp"

namespace headrace::checkpoint {
namespace {

using Names = std::vector<std::string>;

// The names in each step's folder. On a server, one recursive listing is faster than one for each.
std::map<std::uint64_t, Names> remote_steps(const storage::Location& run,
                                            storage::Backend& storage) {
  std::map<std::uint64_t, Names> steps;
  for (const storage::ListEntry& object : storage.list(run, storage::ListDepth::recursive)) {
    const std::size_t slash = object.name.find('/');
    const auto step = format::step_of(object.name.substr(0, slash));
    if (step && slash != std::string::npos) steps[*step].push_back(object.name.substr(slash + 1));
  }
  return steps;
}

// The names in a run's folder, or none if the first save has yet to make that folder. Throws if no
// save could, because the path leads through a file or a broken link.
Names local_run_names(const storage::Location& run, storage::Backend& storage) {
  check_mounted(run);
  if (storage.exists(run)) return storage.visible_names(run);
  storage::Location above = run.absolute().parent();
  while (!storage.exists(above)) above = above.parent();
  if (storage.is_folder(above)) return {};
  throw with_message(system_failure(run.redacted(), "open", ENOTDIR),
                     fmt::format("{}: cannot be the folder of a run, because {} is {}",
                                 run.redacted(), above.redacted(),
                                 model::is_link(above) ? "a link to no folder" : "not a folder"));
}

// The numbers in the names of the steps' folders, ascending.
std::vector<std::uint64_t> local_step_numbers(const storage::Location& run,
                                              storage::Backend& storage) {
  std::vector<std::uint64_t> numbers;
  for (const std::string& name : local_run_names(run, storage)) {
    if (const auto number = format::step_of(name)) numbers.push_back(*number);
  }
  std::ranges::sort(numbers);
  return numbers;
}

void group_by_generation(StepFolder& step) {
  for (const std::string& name : step.names) {
    if (const auto generation = format::step_shard_of(name)) {
      step.generations[*generation].shards.push_back(name);
    } else if (const auto marked = format::marked_generation(name)) {
      Generation& files = step.generations[*marked];
      (format::is_uncommitted_marker(name) ? files.has_uncommitted_marker
                                           : files.has_damaged_marker) = true;
    }
  }
}

// The latest commit order among the generations that must once have been committed.
std::optional<std::uint64_t> order_from_names(const StepFolder& step) {
  std::optional<std::uint64_t> order;
  for (const auto& [name, generation] : step.generations) {
    if (!generation.has_uncommitted_marker && !generation.shards.empty())
      order = std::max(order.value_or(0), format::commit_order_of(name));
  }
  return order;
}

void find_live_generations(StepFolder& step, storage::Backend& storage) {
  const format::Manifest manifest = read_manifest(step.folder, storage);
  step.commit_order = 0;
  for (const format::Manifest::File& file : manifest.files) {
    const auto generation = format::step_shard_of(file.name);
    if (!generation) continue;
    step.generations[*generation].is_live = true;
    step.commit_order = format::commit_order_of(*generation);
  }
}

// Steps are listed in ascending order, and then those that appeared meanwhile. A save removes only
// lower steps, after its commit, so the result has the step that replaced any that has gone.
std::vector<StepFolder> local_steps(const storage::Location& run, storage::Backend& storage) {
  std::vector<StepFolder> steps;
  std::set<std::uint64_t> seen;
  for (bool has_grown = true; has_grown;) {
    has_grown = false;
    for (const std::uint64_t number : local_step_numbers(run, storage)) {
      if (!seen.insert(number).second) continue;
      steps.push_back(read_step(run, number, storage));
      has_grown = true;
    }
  }
  return steps;
}

}  // namespace

void order_steps(std::vector<StepFolder>& steps) {
  std::ranges::stable_sort(steps, {}, &StepFolder::position);
  std::uint64_t lowest_later = std::numeric_limits<std::uint64_t>::max();
  for (StepFolder& step : std::views::reverse(steps)) {
    if (!step.commit_order) continue;
    step.is_stale = step.number > lowest_later;
    lowest_later = std::min(lowest_later, step.number);
  }
}

bool has_changed(const StepFolder& listed, storage::Backend& storage) {
  const StepFolder now = read_step(listed.folder.parent(), listed.number, storage);
  return now.state != listed.state || now.commit_order != listed.commit_order;
}

bool is_known_damaged(const StepFolder& step) {
  return step.failure || std::ranges::any_of(step.generations, [](const auto& each) {
           return each.second.is_live &&
                  (each.second.has_damaged_marker || each.second.shards.empty());
         });
}

format::Manifest read_manifest(const storage::Location& folder, storage::Backend& storage) {
  const storage::Location path = folder / format::manifest_name;
  return format::parse_manifest(model::read_listing(path, storage), path.redacted());
}

bool is_damage(const Error& error) {
  switch (error.kind()) {
    case ErrorKind::checksum:
    case ErrorKind::not_found:
      return true;
    case ErrorKind::format:
    case ErrorKind::storage:
      return error.cause() == ErrorCause::none || error.cause() == ErrorCause::damaged_media;
    default:
      return false;
  }
}

StepFolder describe_step(const storage::Location& folder, Names names, storage::Backend& storage) {
  StepFolder step{.folder = folder, .names = std::move(names)};
  group_by_generation(step);
  step.commit_order = order_from_names(step);
  if (!std::ranges::binary_search(step.names, format::manifest_name)) {
    const bool is_marked = std::ranges::any_of(step.names, format::is_uncommitted_marker);
    step.state = is_marked ? StepState::uncommitted : StepState::no_shards;
    if (step.commit_order) step.state = StepState::lost_manifest;
    return step;
  }
  step.state = StepState::committed;
  // The usual step has one generation, so listing a run reads no manifest.
  if (step.generations.size() != 1 || !step.commit_order) {
    try {
      find_live_generations(step, storage);
      return step;
    } catch (const Error&) {
      step.failure = std::current_exception();
    }
  }
  for (auto& [name, generation] : step.generations) generation.is_live = true;
  return step;
}

StepFolder read_step(const storage::Location& run, std::uint64_t number,
                     storage::Backend& storage) {
  StepFolder step{.folder = run / format::step_name(number)};
  try {
    step = describe_step(step.folder, storage.names_if_any(step.folder), storage);
    step.is_link = model::is_link(step.folder);
    // Only a drive has empty folders. A running or killed commit explains one: a save makes the
    // folder before its marker, and a removal removes the folder after its marker.
    if (step.names.empty() && !step.is_link &&
        (!run.is_local() || storage.has_unfinished_commit(run, run_commit_subject) ||
         !storage.exists(step.folder))) {
      step.state = StepState::uncommitted;
    }
  } catch (const Error&) {
    step.failure = std::current_exception();
  }
  step.number = number;
  return step;
}

void check_mounted(const storage::Location& run) {
  if (!run.is_local()) return;
  for (auto folder = run.absolute().path(); folder.has_relative_path();
       folder = folder.parent_path()) {
    if (!node::awaits_mount(folder)) continue;
    throw Error(ErrorKind::storage,
                fmt::format("{}: /etc/fstab has a file system for {}, which is not mounted; mount "
                            "it, or make a folder there to use the drive beneath it",
                            run.redacted(), folder.string()),
                ENODEV);
  }
}

std::vector<StepFolder> list_steps(const storage::Location& run, storage::Backend& storage) {
  std::vector<StepFolder> steps;
  if (run.is_remote()) {
    for (auto& [number, names] : remote_steps(run, storage)) {
      steps.push_back(describe_step(run / format::step_name(number), std::move(names), storage));
      steps.back().number = number;
    }
  } else {
    steps = local_steps(run, storage);
  }
  order_steps(steps);
  return steps;
}

std::vector<std::uint64_t> committed_steps(const storage::Location& run,
                                           storage::Backend& storage) {
  std::vector<std::uint64_t> steps;
  if (run.is_remote()) {
    for (const auto& [number, names] : remote_steps(run, storage)) {
      if (std::ranges::binary_search(names, format::manifest_name)) steps.push_back(number);
    }
    return steps;
  }
  steps = local_step_numbers(run, storage);
  std::erase_if(steps, [&](auto step) {
    return !storage.exists(run / format::step_name(step) / format::manifest_name);
  });
  return steps;
}

std::vector<storage::Location> step_manifests(const storage::Location& run,
                                              const Runtime& runtime) {
  std::vector<storage::Location> manifests;
  for (const StepFolder& step : list_steps(run.absolute(), runtime.storage())) {
    if (step.failure || step.state == StepState::committed ||
        step.state == StepState::lost_manifest)
      manifests.push_back(step.folder / format::manifest_name);
  }
  std::ranges::sort(manifests);
  return manifests;
}

}  // namespace headrace::checkpoint
