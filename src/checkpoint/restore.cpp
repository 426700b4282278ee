#include "checkpoint/restore.hpp"

#include <algorithm>

#include "checkpoint/foreign_checkpoints.hpp"
#include "checkpoint/origin.hpp"
#include "checkpoint/save_queue.hpp"
#include "checkpoint/step_sweep.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "model/jobs.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::checkpoint {
namespace {

// The metadata in the header of a rank's first shard.
Metadata metadata_of_rank(const StepFolder& step, const RankGroup& ranks,
                          storage::Backend& storage) {
  for (const auto& [name, generation] : step.generations) {
    if (!generation.is_live || generation.shards.empty()) continue;
    const auto names = format::NumberedName::parse(generation.shards[0]).value();
    const storage::Location file =
        step.folder / names.name(ranks.rank * (names.count / ranks.size) + 1);
    return model::Shard(storage.open(file, storage::Opening::immutable), Verify::always)
        .metadata.value_or(Metadata());
  }
  fail(ErrorKind::not_found, "{}: has lost its shards", step.folder.redacted());
}

OpenStep open_step(const StepFolder& step, const LoadOptions& options, const RankGroup& ranks) {
  const std::filesystem::path manifest = (step.folder / format::manifest_name).text();
  auto reader = std::make_unique<const model::ModelReader>(Source(manifest), options);
  Metadata metadata = reader->metadata().value_or(Metadata());
  if (ranks.size == 1) reader->open_all();  // a rank of many needs few of the files
  const auto saved_by = metadata.find(ranks_key);
  if (ranks.rank > 0 && saved_by != metadata.end() &&
      saved_by->second == std::to_string(ranks.size)) {
    for (auto& [key, value] : metadata_of_rank(step, ranks, reader->runtime().storage()))
      metadata[key] = std::move(value);
  }
  return {step.folder, std::move(reader), std::move(metadata)};
}

// Throws unless all that the plan reads matches its checksums, and fits its new dtype.
Report verify_plan(const model::ModelReader& reader, const RestoreTargets::Plan& plan,
                   LoadOptions options) {
  options.device = plan.device;
  if (plan.reads) {
    options.filter = [&](const std::string& name) { return plan.reads->contains(name); };
    options.slices = *plan.reads;
  }
  const Report read = plan.reads ? model::verify_selected(reader, options)
                                 : model::verify_model(reader, options, true);
  model::check_ranges(reader, plan.conversions, options);
  // No byte was delivered, so only the cost counts.
  return {.storage_bytes = read.storage_bytes,
          .seconds = read.seconds,
          .cpu_seconds = read.cpu_seconds,
          .verified = true,
          .page_cache = read.page_cache};
}

bool reads_whole_step(const model::ModelReader& reader, const RestoreTargets::Plan& plan) {
  return !plan.reads || std::ranges::all_of(reader.tensors(), [&](const TensorInfo& tensor) {
    const auto read = plan.reads->find(tensor.name);
    return tensor.bytes() == 0 || (read != plan.reads->end() && read->second.empty());
  });
}

// The steps in one folder that a restore may consider.
std::vector<StepFolder> steps_to_consider(const storage::Location& run,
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
  return steps;
}

// The steps of the run and its mirror, the last committed first, and the run's copy of a step
// before the mirror's. A committed step of unknown order is damaged, and goes before the others so
// that it is reported.
std::vector<StepFolder> candidates_in(const Run& run, std::optional<std::uint64_t> number,
                                      std::vector<Reason>& skipped, storage::Backend& storage) {
  auto steps = steps_to_consider(run.folder, number, storage);
  const auto own_last = steps.empty() ? std::nullopt : std::optional(steps.back());
  std::vector<StepFolder> mirrored;
  try {
    if (run.mirror) {
      mirrored = steps_to_consider(*run.mirror, number, storage);
      if (!number && !steps.empty() && run.mirror->is_local() && !storage.exists(*run.mirror)) {
        skipped.push_back(
            {"mirror_failed",
             fmt::format("The run has steps, but its mirror {} does not exist.",
                         run.mirror->redacted()),
             "Unless the mirror is new, mount its file system, which may hold newer steps."});
      }
      std::ranges::for_each(mirrored, commit_after);
      steps.insert(steps.begin(), mirrored.begin(), mirrored.end());
      order_steps(steps);
    }
  } catch (const Error& error) {
    // To go on from an older step would be a rollback, after which retention drops the newer ones.
    if (!number) throw unlisted_mirror(error);
    if (std::ranges::count(steps, StepState::committed, &StepFolder::state) == 0) throw;
    skipped.push_back({"mirror_failed",
                       fmt::format("The mirror was not searched for steps: {}.", error.what()),
                       ""});
  }
  if (!number && own_last) check_same_origin(*own_last, mirrored, storage);
  if (number && steps.empty()) {
    throw Error(ErrorKind::not_found,
                fmt::format("{}: has no step {}", run.folder.redacted(), *number), ENOENT);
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

// Reports a damaged step that was tried before `restored`, which may be another copy of it.
Reason damage_before(const StepFolder& restored, const StepFolder& damaged, const Error& cause) {
  const bool is_copy = damaged.number == restored.number &&
                       (!damaged.commit_order || damaged.commit_order == restored.commit_order);
  if (!is_copy) return passed_over(damaged, cause);
  return {"damaged_step",
          fmt::format("Step {} was restored from {}, because its other copy is damaged: {}.",
                      restored.number, restored.folder.redacted(), cause.what()),
          ""};
}

// The folder names of the stale steps with a number of at least `min_number`.
std::vector<std::string> stale_names(const std::vector<StepFolder>& steps,
                                     std::uint64_t min_number) {
  std::vector<std::string> names;
  for (const StepFolder& step : steps) {
    if (step.is_stale && step.number >= min_number &&
        std::ranges::count(names, step.folder.name()) == 0)
      names.push_back(step.folder.name());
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
        !has_changed(step, storage)) {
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

// Lists the candidates on every rank, once this process's saves to the run have ended.
std::vector<StepFolder> agree_on_candidates(const Run& run, std::optional<std::uint64_t> number,
                                            std::vector<Reason>& skipped, const RankGroup& ranks,
                                            storage::Backend& storage) {
  ranks.together([&] {
    SaveQueue& queue = SaveQueue::get();
    run.mirror ? queue.wait_until_done(run.folder) : queue.wait_for_earlier(run.folder);
  });
  std::vector<StepFolder> candidates;
  const auto views = ranks.share([&] {
    candidates = candidates_in(run, number, skipped, storage);
    std::string view;
    for (const StepFolder& step : candidates)
      view += fmt::format("{}-{} ", step.number, step.commit_order.value_or(0));
    return view;
  });
  if (std::cmp_less(std::ranges::count(views, views[0]), views.size())) {
    fail(ErrorKind::storage,
         "{}: the ranks see different steps there; all must see one folder, to which no other job "
         "is saving",
         run.folder.redacted());
  }
  return candidates;
}

struct VerifiedStep {
  OpenStep step;
  Restored restored;
};

VerifiedStep verify_step(const StepFolder& candidate, const RestoreTargets& targets,
                         const LoadOptions& options, const RankGroup& ranks) {
  if (candidate.state != StepState::committed) throw missing_manifest(candidate);
  OpenStep step;
  ranks.together([&] { step = open_step(candidate, options, ranks); });
  const RestoreTargets::Plan plan = targets.plan(step);
  Restored restored{candidate.number, step.folder.text(), step.metadata};
  ranks.together([&] { restored.report = verify_plan(*step.reader, plan, options); });
  if (reads_whole_step(*step.reader, plan))
    record_damage(candidate, nullptr, step.reader->runtime().storage());
  return {std::move(step), std::move(restored)};
}

// Takes the numbered step, or else the last committed one that is neither stale nor damaged.
std::optional<VerifiedStep> find_step(const Run& run, std::optional<std::uint64_t> number,
                                      const RestoreTargets& targets, LoadOptions options,
                                      const RankGroup& ranks) {
  options.verify = Verify::always;
  const auto scope = model::preparation_scope(options);
  const Engine engine = engine::engine_or_shared(options.engine);
  storage::Backend& storage = Runtime::of(engine).storage();
  std::vector<Reason> skipped;
  const auto candidates = agree_on_candidates(run, number, skipped, ranks, storage);
  std::vector<std::pair<const StepFolder*, Error>> damaged;
  for (const StepFolder& candidate : candidates) {
    if (candidate.is_stale) continue;
    VerifiedStep found;
    try {
      found = verify_step(candidate, targets, options, ranks);
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      if (ranks.size == 1 && error.kind() == ErrorKind::not_found &&
          has_changed(candidate, storage))
        return find_step(run, number, targets, options, ranks);
      if (ranks.rank == 0) record_damage(candidate, &error, storage);
      damaged.emplace_back(&candidate, error);
      continue;
    }
    // The manifest could not be read a moment ago, so the step's place in the order is unknown.
    if (!candidate.commit_order && !number) return find_step(run, number, targets, options, ranks);
    for (const auto& [step, cause] : damaged)
      skipped.push_back(damage_before(candidate, *step, cause));
    if (!number) report_higher_steps(skipped, run.folder, candidates, candidate.number, storage);
    found.restored.report.fallbacks = std::move(skipped);
    return found;
  }
  if (!damaged.empty()) fail_all_damaged(damaged.front().second, candidates);
  refuse_foreign_checkpoints(run.folder, storage);
  if (run.mirror) refuse_foreign_checkpoints(*run.mirror, storage);
  return std::nullopt;
}

}  // namespace

std::optional<Restored> restore_step(const Run& run, std::optional<std::uint64_t> number,
                                     const RestoreTargets& targets, const LoadOptions& options,
                                     const RankGroup& ranks) {
  std::optional<VerifiedStep> found = find_step(run, number, targets, options, ranks);
  set_origin(run, found ? found->step.metadata[origin_key] : format::unique_token());
  if (!found) return std::nullopt;
  const auto fill = [&](const std::map<std::string, Tensor>& round,
                        const RestoreTargets::Slices& slices) {
    LoadOptions sliced = options;
    sliced.slices.insert(slices.begin(), slices.end());
    Report report = model::fill_targets(*found->step.reader, round, sliced);
    found->restored.report.merge(report);
    return report;
  };
  targets.supply(found->restored.report, fill);
  return std::move(found->restored);
}

}  // namespace headrace::checkpoint
