#include "checkpoint/restore.hpp"

#include <algorithm>

#include "checkpoint/foreign_checkpoints.hpp"
#include "checkpoint/save_queue.hpp"
#include "checkpoint/step_sweep.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "model/jobs.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::checkpoint {
namespace {

// Opens a step, and throws unless all of it matches its checksums.
OpenStep open_verified(const StepFolder& step, const LoadOptions& options) {
  const std::filesystem::path manifest = (step.folder / format::manifest_name).text();
  auto reader = std::make_unique<const model::ModelReader>(Source(manifest), options);
  const Report read = model::verify_model(*reader, options, true);
  // No byte was delivered, so only the cost counts.
  Report verification{.storage_bytes = read.storage_bytes,
                      .seconds = read.seconds,
                      .cpu_seconds = read.cpu_seconds,
                      .verified = true,
                      .page_cache = read.page_cache};
  return {step.number, step.folder, std::move(reader), std::move(verification)};
}

// The steps that a restore may consider, the last committed first. A committed step of unknown
// order is damaged, and goes before the others so that it is reported.
std::vector<StepFolder> candidates_in(const storage::Location& run,
                                      std::optional<std::uint64_t> number,
                                      storage::Backend& storage) {
  auto steps = number ? std::vector{read_step(run, *number, storage)} : list_steps(run, storage);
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
    throw Error(ErrorKind::not_found, fmt::format("{}: has no step {}", run.redacted(), *number),
                ENOENT);
  }
  std::ranges::reverse(steps);
  std::ranges::stable_partition(steps, [](const StepFolder& step) {
    return step.state == StepState::committed && !step.commit_order;
  });
  return steps;
}

Error missing_manifest(const StepFolder& step) {
  return {ErrorKind::not_found,
          fmt::format("{}: has {}; restore it from a copy, or remove the folder",
                      step.folder.redacted(),
                      step.state == StepState::lost_manifest
                          ? "shards, but has lost its manifest, headrace.json"
                          : "no manifest, headrace.json, and no shards of a step"),
          ENOENT};
}

Reason passed_over(const StepFolder& step, const Error& cause) {
  return {"damaged_step", fmt::format("Step {} was passed over: {}.", step.number, cause.what()),
          ""};
}

// The folder names of the stale steps with a number of at least `min_number`.
std::vector<std::string> stale_names(const std::vector<StepFolder>& steps,
                                     std::uint64_t min_number) {
  std::vector<std::string> names;
  for (const StepFolder& step : steps) {
    if (step.is_stale && step.number >= min_number) names.push_back(step.folder.name());
  }
  return names;
}

// Reports the steps and foreign checkpoints that have a higher number than the restored step, and
// were not tried.
void report_higher_steps(std::vector<Reason>& reasons, const storage::Location& run,
                         const std::vector<StepFolder>& steps, std::uint64_t restored,
                         storage::Backend& storage) {
  for (const StepFolder& step : steps) {
    if (step.state == StepState::no_shards && step.number > restored &&
        read_step(run, step.number, storage).state == StepState::no_shards) {
      reasons.push_back(passed_over(step, missing_manifest(step)));
    }
  }
  if (const auto stale = stale_names(steps, restored); !stale.empty()) {
    reasons.push_back({"stale_step",
                       fmt::format("{} was rolled back, so step {} was restored, and not {}.",
                                   run.redacted(), restored, format_names(stale)),
                       "To restore a stale step, give its number."});
  }
  if (const auto foreign = later_foreign_checkpoints(run, restored, storage); !foreign.empty()) {
    reasons.push_back(
        {"foreign_checkpoint",
         fmt::format("Step {} was restored, but {} also holds {}, which is not a step "
                     "of the run.",
                     restored, run.redacted(), format_names(foreign)),
         ""});
  }
}

[[noreturn]] void fail_all_damaged(const Error& latest, const std::vector<StepFolder>& steps) {
  const auto stale = stale_names(steps, 0);
  const std::string advice =
      stale.empty() ? ""
                    : fmt::format("; or give the number of a step from before the rollback: {}",
                                  format_names(stale));
  throw with_message(latest, latest.what() + advice);
}

// Whether another process has committed, replaced or dropped the step since it was listed.
bool has_changed(const storage::Location& run, const StepFolder& listed,
                 storage::Backend& storage) {
  const StepFolder now = read_step(run, listed.number, storage);
  return now.state != listed.state || now.commit_order != listed.commit_order;
}

// Opens the numbered step, or else the last committed one that is neither stale nor damaged.
std::optional<OpenStep> find_step(const storage::Location& run, std::optional<std::uint64_t> number,
                                  LoadOptions options) {
  options.verify = Verify::always;
  const auto scope = model::preparation_scope(options);
  SaveQueue::get().wait_for_earlier(run);
  const Engine engine = engine::engine_or_shared(options.engine);
  storage::Backend& storage = Runtime::of(engine).storage();
  const auto candidates = candidates_in(run, number, storage);
  std::vector<Reason> skipped;
  std::optional<Error> latest_damage;
  for (const StepFolder& candidate : candidates) {
    if (candidate.is_stale) continue;
    OpenStep step;
    try {
      if (candidate.state != StepState::committed) throw missing_manifest(candidate);
      step = open_verified(candidate, options);
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      if (error.kind() == ErrorKind::not_found && has_changed(run, candidate, storage))
        return find_step(run, number, options);
      record_damage(candidate, true, storage);
      if (!latest_damage) latest_damage = error;
      skipped.push_back(passed_over(candidate, error));
      continue;
    }
    // The manifest could not be read a moment ago, so the step's place in the order is unknown.
    if (!candidate.commit_order && !number) return find_step(run, number, options);
    record_damage(candidate, false, storage);
    if (!number) report_higher_steps(skipped, run, candidates, candidate.number, storage);
    step.verification.fallbacks = std::move(skipped);
    return step;
  }
  if (latest_damage) fail_all_damaged(*latest_damage, candidates);
  refuse_foreign_checkpoints(run, storage);
  return std::nullopt;
}

}  // namespace

std::optional<Restored> restore_step(const storage::Location& run,
                                     std::optional<std::uint64_t> number,
                                     const RestoreTargets& targets, const LoadOptions& options) {
  const std::optional<OpenStep> step = find_step(run, number, options);
  if (!step) return std::nullopt;
  const model::ModelReader& reader = *step->reader;
  model::check_ranges(reader, targets.plan(*step), options);
  Restored restored{step->number, step->folder.text(), reader.metadata().value_or(Metadata()),
                    step->verification};
  targets.supply([&](const std::map<std::string, Tensor>& round) {
    Report report = model::fill_targets(reader, round, options);
    restored.report.merge(report);
    return report;
  });
  return restored;
}

}  // namespace headrace::checkpoint
