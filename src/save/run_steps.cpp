#include "run_steps.hpp"

#include <algorithm>
#include <limits>
#include <ranges>

#include "draft.hpp"
#include "durable.hpp"
#include "folder.hpp"
#include "manifest.hpp"
#include "names.hpp"
#include "objects.hpp"
#include "shard.hpp"
#include "step_names.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// The names in each step's folder, from one listing.
std::map<std::uint64_t, Names> remote_steps(const fs::path& run, const Runtime& runtime) {
  std::map<std::uint64_t, Names> steps;
  for (const ListedObject& object : objects_in(run, ObjectSpace::Reach::all, runtime)) {
    const std::size_t slash = object.name.find('/');
    const auto step = step_of(object.name.substr(0, slash));
    if (step && slash != std::string::npos) steps[*step].push_back(object.name.substr(slash + 1));
  }
  return steps;
}

// Ascending.
std::vector<std::uint64_t> local_step_numbers(const fs::path& run) {
  std::vector<std::uint64_t> numbers;
  for (const std::string& name : is_taken(run) ? names_in(run) : Names()) {
    if (const auto number = step_of(name)) numbers.push_back(*number);
  }
  std::ranges::sort(numbers);
  return numbers;
}

void group_by_generation(StepFolder& step) {
  for (const std::string& name : step.names) {
    if (const auto generation = step_shard_of(name)) {
      step.generations[*generation].shards.push_back(name);
    } else if (const auto marked = marked_generation(name)) {
      Generation& files = step.generations[*marked];
      (is_uncommitted_marker(name) ? files.has_uncommitted_marker : files.has_damaged_marker) =
          true;
    }
  }
}

// The latest commit order among the generations that must once have been committed.
std::optional<std::uint64_t> order_from_names(const StepFolder& step) {
  std::optional<std::uint64_t> order;
  for (const auto& [name, generation] : step.generations) {
    if (!generation.has_uncommitted_marker && !generation.shards.empty())
      order = std::max(order.value_or(0), commit_order_of(name));
  }
  return order;
}

void find_live_generations(StepFolder& step, const Runtime& runtime) {
  const fs::path path = inside(step.folder, manifest_name);
  const Manifest manifest = parse_manifest(read_listing(*runtime.open(path)), shown(path));
  step.commit_order = 0;
  for (const Manifest::File& file : manifest.files) {
    const auto generation = step_shard_of(file.name);
    if (!generation) continue;
    step.generations[*generation].is_live = true;
    step.commit_order = commit_order_of(*generation);
  }
}

// Steps are listed in ascending order, and then those that appeared meanwhile. A save removes only
// lower steps, after its commit, so the result has the step that replaced any that has gone.
std::vector<StepFolder> local_steps(const fs::path& run, const Runtime& runtime) {
  std::vector<StepFolder> steps;
  std::set<std::uint64_t> seen;
  for (bool has_grown = true; has_grown;) {
    has_grown = false;
    for (const std::uint64_t number : local_step_numbers(run)) {
      if (!seen.insert(number).second) continue;
      steps.push_back(read_step(run, number, runtime));
      has_grown = true;
    }
  }
  return steps;
}

void mark_stale_steps(std::vector<StepFolder>& steps) {
  std::uint64_t lowest_later = std::numeric_limits<std::uint64_t>::max();
  for (StepFolder& step : std::views::reverse(steps)) {
    if (!step.commit_order) continue;
    step.is_stale = step.number > lowest_later;
    lowest_later = std::min(lowest_later, step.number);
  }
}

}  // namespace

bool is_damage(const Error& error) {
  const int code = error.system_error();
  switch (error.kind()) {
    case ErrorKind::checksum:
    case ErrorKind::not_found:
      return true;
    case ErrorKind::format:
    case ErrorKind::storage:
      return code == 0 || code == EIO || code == EBADMSG || code == EUCLEAN;
    default:
      return false;
  }
}

StepFolder describe_step(const fs::path& folder, Names names, const Runtime& runtime) {
  StepFolder step{.folder = folder, .names = std::move(names)};
  group_by_generation(step);
  step.commit_order = order_from_names(step);
  if (!std::ranges::binary_search(step.names, manifest_name)) {
    step.state = step.commit_order                                        ? StepState::lost_manifest
                 : std::ranges::any_of(step.names, is_uncommitted_marker) ? StepState::uncommitted
                                                                          : StepState::no_shards;
    return step;
  }
  step.state = StepState::committed;
  // The usual step has one generation, so listing a run reads no manifest.
  if (step.generations.size() != 1 || !step.commit_order) {
    try {
      find_live_generations(step, runtime);
      return step;
    } catch (const Error&) {
      step.failure = std::current_exception();
    }
  }
  for (auto& [name, generation] : step.generations) generation.is_live = true;
  return step;
}

StepFolder read_step(const fs::path& run, std::uint64_t number, const Runtime& runtime) {
  StepFolder step{.folder = inside(run, step_name(number))};
  try {
    step = describe_step(step.folder, names_if_any(step.folder, runtime), runtime);
    std::error_code ignored;
    step.is_link = !is_url(run) && fs::is_symlink(step.folder, ignored);
    // A save makes the folder before its marker, and a removal removes the folder after it.
    if (step.names.empty() && !step.is_link &&
        (is_url(run) || is_draft_begun(run, steps_draft_subject) || !is_taken(step.folder))) {
      step.state = StepState::uncommitted;
    }
  } catch (const Error&) {
    step.failure = std::current_exception();
  }
  step.number = number;
  return step;
}

std::vector<StepFolder> list_steps(const fs::path& run, const Runtime& runtime) {
  std::vector<StepFolder> steps;
  if (is_url(run)) {
    for (auto& [number, names] : remote_steps(run, runtime)) {
      steps.push_back(describe_step(inside(run, step_name(number)), std::move(names), runtime));
      steps.back().number = number;
    }
  } else {
    steps = local_steps(run, runtime);
  }
  std::ranges::sort(
      steps, {}, [](const StepFolder& step) { return std::pair(step.commit_order, step.number); });
  mark_stale_steps(steps);
  return steps;
}

std::vector<std::uint64_t> steps_in(const fs::path& run, const Runtime& runtime) {
  std::vector<std::uint64_t> steps;
  if (is_url(run)) {
    for (const auto& [number, names] : remote_steps(run, runtime)) {
      if (std::ranges::binary_search(names, manifest_name)) steps.push_back(number);
    }
    return steps;
  }
  steps = local_step_numbers(run);
  std::erase_if(steps, [&](auto step) { return !is_taken(run / step_name(step) / manifest_name); });
  return steps;
}

}  // namespace headrace
