// Finding the step to restore.
#include <algorithm>

#include "fail.hpp"
#include "foreign_checkpoints.hpp"
#include "headrace/detail/saving.hpp"
#include "load_into.hpp"
#include "manifest.hpp"
#include "names.hpp"
#include "range_check.hpp"
#include "save_queue.hpp"
#include "step_sweep.hpp"
#include "text.hpp"
#include "verify.hpp"

namespace headrace::detail {
namespace {

namespace fs = std::filesystem;

// The tensors are read again at once, so this goes through the page cache where they fit there.
Report verify_step(const Model& model, Runtime& runtime, LoadOptions options) {
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : model.tensors()) bytes += tensor.bytes();
  const bool fits = bytes < available_host_memory() / 2 / ranks_on_node();
  options.require = fits && !options.require && !is_url(model.name()) ? std::optional(Route::cached)
                                                                      : std::nullopt;
  return verify_model(model, runtime, options);
}

// The steps that a restore may consider, the last committed first. A committed step of unknown
// order is damaged, and goes before the others so that it is reported.
std::vector<StepFolder> candidates_in(const fs::path& run, std::optional<std::uint64_t> number,
                                      const Runtime& runtime) {
  auto steps = number ? std::vector{read_step(run, *number, runtime)} : list_steps(run, runtime);
  for (const StepFolder& step : steps) {
    try {
      if (step.failure) std::rethrow_exception(step.failure);
    } catch (const Error& error) {
      // The commit order is unknown, so any other step could be the wrong one.
      if (step.state != StepState::committed || !is_damage(error)) throw;
    }
  }
  std::erase_if(steps, [](const StepFolder& step) { return step.state == StepState::uncommitted; });
  if (number && steps.empty()) {
    throw Error(ErrorKind::not_found, fmt::format("{}: has no step {}", shown(run), *number),
                ENOENT);
  }
  std::ranges::reverse(steps);
  std::ranges::stable_partition(steps, [](const StepFolder& step) {
    return step.state == StepState::committed && !step.commit_order;
  });
  return steps;
}

Error missing_manifest(const StepFolder& step) {
  return {
      ErrorKind::not_found,
      fmt::format("{}: has {}; restore it from a copy, or remove the folder", shown(step.folder),
                  step.state == StepState::lost_manifest
                      ? "shards, but has lost its manifest, headrace.json"
                      : "no manifest, headrace.json, and no shards of a step"),
      ENOENT};
}

Reason passed_over(const StepFolder& step, const Error& cause) {
  return {"damaged_step", fmt::format("Step {} was passed over: {}.", step.number, cause.what()),
          ""};
}

// The folders' names of the stale steps with a number of at least `least`.
std::vector<std::string> stale_names(const std::vector<StepFolder>& steps, std::uint64_t least) {
  std::vector<std::string> names;
  for (const StepFolder& step : steps) {
    if (step.is_stale && step.number >= least) names.push_back(file_name_of(step.folder));
  }
  return names;
}

// Reports what has a higher number than the restored step, and was not tried.
void report_higher_steps(std::vector<Reason>& reasons, const fs::path& run,
                         const std::vector<StepFolder>& steps, std::uint64_t restored,
                         const Runtime& runtime) {
  for (const StepFolder& step : steps) {
    if (step.state == StepState::no_shards && step.number > restored &&
        read_step(run, step.number, runtime).state == StepState::no_shards) {
      reasons.push_back(passed_over(step, missing_manifest(step)));
    }
  }
  if (const auto stale = stale_names(steps, restored); !stale.empty()) {
    reasons.push_back({"stale_step",
                       fmt::format("{} was rolled back, so step {} was restored, and not {}.",
                                   shown(run), restored, format_names(stale)),
                       "To restore a stale step, give its number."});
  }
  if (const auto foreign = later_foreign_checkpoints(run, restored, runtime); !foreign.empty()) {
    reasons.push_back(
        {"foreign_checkpoint",
         fmt::format("Step {} was restored, but {} also holds {}, which is not a step "
                     "of the run.",
                     restored, shown(run), format_names(foreign)),
         ""});
  }
}

[[noreturn]] void fail_all_damaged(const Error& latest, const std::vector<StepFolder>& steps) {
  const auto stale = stale_names(steps, 0);
  const std::string advice =
      stale.empty() ? ""
                    : fmt::format("; or give the number of a step from before the rollback: {}",
                                  format_names(stale));
  throw Error(latest.kind(), latest.what() + advice, latest.system_error());
}

}  // namespace

std::vector<fs::path> OpenStep::manifests(const Checkpoints& run) {
  std::vector<fs::path> paths;
  for (const StepFolder& step : list_steps(run.folder_, Runtime::of(Engine::shared()))) {
    if (step.failure || step.state == StepState::committed ||
        step.state == StepState::lost_manifest)
      paths.push_back(inside(step.folder, manifest_name));
  }
  std::ranges::sort(paths);
  return paths;
}

struct OpenStep::State {
  State(std::uint64_t its_step, const fs::path& run, const LoadOptions& options)
      : step(its_step),
        folder(inside(run, step_name(step))),
        engine(engine_or_shared(options.engine)),
        model(inside(folder, manifest_name), Runtime::of(engine), options) {
    const Report verified = verify_step(model, Runtime::of(engine), options);
    check = {.storage_bytes = verified.storage_bytes,
             .seconds = verified.seconds,
             .cpu_seconds = verified.cpu_seconds,
             .verified = true};
  }

  const std::uint64_t step;
  const fs::path folder;
  const Engine engine;
  const Model model;
  Report check;
};

std::optional<OpenStep> OpenStep::find(const Checkpoints& run, std::optional<std::uint64_t> step,
                                       LoadOptions options) {
  options.verify = Verify::always;
  const Poll poll = [&] {
    if (options.progress) options.progress(0, 0);
  };
  const PollScope scope(poll);
  SaveQueue::get().wait_for_earlier(run.folder_, poll);
  const Engine engine = engine_or_shared(options.engine);
  const Runtime& runtime = Runtime::of(engine);
  const auto candidates = candidates_in(run.folder_, step, runtime);
  std::vector<Reason> skipped;
  std::optional<Error> latest_damage;
  for (const StepFolder& candidate : candidates) {
    if (candidate.is_stale) continue;
    std::shared_ptr<State> state;
    try {
      if (candidate.state != StepState::committed) throw missing_manifest(candidate);
      state = std::make_shared<State>(candidate.number, run.folder_, options);
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      // Another process may have committed, replaced or dropped the step just now.
      if (error.kind() == ErrorKind::not_found) {
        const StepFolder now = read_step(run.folder_, candidate.number, runtime);
        if (now.state != candidate.state || now.commit_order != candidate.commit_order)
          return find(run, step, options);
      }
      record_damage(candidate, true, runtime);
      if (!latest_damage) latest_damage = error;
      skipped.push_back(passed_over(candidate, error));
      continue;
    }
    // Its manifest could not be read a moment ago, so its place among the others is unknown.
    if (!candidate.commit_order && !step) return find(run, step, options);
    record_damage(candidate, false, runtime);
    if (!step) report_higher_steps(skipped, run.folder_, candidates, candidate.number, runtime);
    state->check.fallbacks = std::move(skipped);
    return OpenStep(state);
  }
  if (latest_damage) fail_all_damaged(*latest_damage, candidates);
  refuse_foreign_checkpoints(run.folder_, runtime);
  return std::nullopt;
}

Restored OpenStep::checked() const {
  return {state_->step, state_->folder, state_->model.metadata().value_or(Metadata()),
          state_->check};
}

const std::vector<TensorInfo>& OpenStep::tensors() const { return state_->model.tensors(); }

void OpenStep::check_ranges(const std::vector<std::pair<std::string, DType>>& dtypes,
                            const LoadOptions& options) const {
  headrace::check_ranges(state_->model, dtypes, Runtime::of(state_->engine), options);
}

Report OpenStep::fill(const std::map<std::string, Tensor>& targets,
                      const LoadOptions& options) const {
  Tally tally;
  return fill_targets(targets, state_->model, tally, options, Leeway::unexpected);
}

std::optional<fs::path> find_manifest(const fs::path& location,
                                      const std::optional<Engine>& engine) {
  const Engine used = engine_or_shared(engine);
  const Runtime& runtime = Runtime::of(used);
  const fs::path source = pinned(location, runtime);
  if (const auto file = open_unless_folder(source, runtime))
    return looks_like_manifest(read_start(*file)) ? std::optional(source) : std::nullopt;
  const fs::path manifest = inside(source, manifest_name);
  return open_if_any(manifest, runtime) ? std::optional(manifest) : std::nullopt;
}

}  // namespace headrace::detail
