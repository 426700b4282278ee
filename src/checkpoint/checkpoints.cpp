// The public Checkpoints class.
#include "headrace/checkpoints.hpp"

#include <algorithm>

#include "checkpoint/restore.hpp"
#include "checkpoint/save_queue.hpp"
#include "checkpoint/step_save.hpp"
#include "checkpoint/step_sweep.hpp"
#include "util/error.hpp"

namespace headrace::checkpoint {
namespace {

bool remove_from(const storage::Location& run, std::uint64_t number, Runtime& runtime) {
  const StepFolder listed = read_step(run, number, runtime.storage());
  if (listed.names.empty() && listed.failure) std::rethrow_exception(listed.failure);
  if (listed.names.empty()) return false;
  engine::ReportBuilder report_builder;
  const WriteContext context{runtime, report_builder};
  Commit commit(run, run_commit_subject, context);
  const StepFolder step = read_step(run, number, runtime.storage());
  if (step.names.empty() || step.state == StepState::uncommitted) return false;
  commit.run_between_sweeps([] {}, [&] { remove_step(step, commit); });
  return true;
}

}  // namespace
}  // namespace headrace::checkpoint

namespace headrace {

Checkpoints::Checkpoints(const std::filesystem::path& folder, CheckpointOptions options)
    : options_(std::move(options)) {
  const storage::Location run = storage::Location::parse(folder).absolute();
  folder_ = run.text();
  for (const auto& [count, name] : {std::pair(options_.keep, "keep"),
                                    {options_.keep_every, "keep_every"},
                                    {options_.keep_best, "keep_best"}}) {
    if (count == 0) fail(ErrorKind::argument, "{} must be at least 1", name);
    if (count && !options_.keep) options_.keep = 1;
  }
  for (std::filesystem::path& given : options_.drives) {
    const storage::Location drive = storage::Location::parse(given).absolute();
    if (!drive.is_local() || !run.is_local())
      fail(ErrorKind::argument, "drives are local folders, and serve only a run in a local folder");
    given = drive.path();
  }
  if (!options_.mirror) return;
  const storage::Location mirror = storage::Location::parse(*options_.mirror).absolute();
  mirror.check_writable();
  if (mirror.canonical() == run.canonical())
    fail(ErrorKind::argument, "{}: a run cannot be its own mirror", run.redacted());
  options_.mirror = mirror.text();
}

Save Checkpoints::save(std::uint64_t step, const std::map<std::string, Tensor>& tensors,
                       const SaveOptions& options, std::optional<double> metric) const {
  return checkpoint::start_step_save(checkpoint::Run(*this), {step, metric}, tensors, options);
}

std::vector<std::uint64_t> Checkpoints::steps(const std::optional<Engine>& engine) const {
  const checkpoint::Run run(*this);
  storage::Backend& storage = Runtime::of(engine::engine_or_shared(engine)).storage();
  std::vector<std::uint64_t> own = checkpoint::committed_steps(run.folder, storage);
  if (!run.mirror) return own;
  try {
    std::vector<std::uint64_t> both;
    std::ranges::set_union(own, checkpoint::committed_steps(*run.mirror, storage),
                           std::back_inserter(both));
    return both;
  } catch (const Error& error) {
    throw checkpoint::unlisted_mirror(error);
  }
}

std::filesystem::path Checkpoints::folder_of(std::uint64_t step,
                                             const std::optional<Engine>& engine) const {
  const checkpoint::Run run(*this);
  const std::string name = format::step_name(step);
  const auto has_step = [&](const storage::Location& folder) {
    return Runtime::of(engine::engine_or_shared(engine))
        .storage()
        .exists(folder / name / format::manifest_name);
  };
  const bool is_in_mirror = run.mirror && !has_step(run.folder) && has_step(*run.mirror);
  return ((is_in_mirror ? *run.mirror : run.folder) / name).text();
}

bool Checkpoints::remove(std::uint64_t step, const std::optional<Engine>& engine) const {
  const checkpoint::Run run(*this);
  const Engine used = engine::engine_or_shared(engine);
  checkpoint::SaveQueue::get().wait_until_done(run.folder);
  // The mirror goes first, since a restore would find a step that only the mirror still has.
  const bool was_mirrored =
      run.mirror && checkpoint::remove_from(*run.mirror, step, Runtime::of(used));
  return checkpoint::remove_from(run.folder, step, Runtime::of(used)) || was_mirrored;
}

std::optional<Restored> Checkpoints::restore(const std::map<std::string, Tensor>& targets,
                                             std::optional<std::uint64_t> step,
                                             const LoadOptions& options) const {
  const auto plan = [&](const checkpoint::OpenStep&) {
    checkpoint::RestoreTargets::Plan planned;
    for (const auto& [name, target] : targets) {
      planned.conversions.emplace_back(name, target.dtype);
      if (planned.device.is_host()) planned.device = target.memory.device;
    }
    return planned;
  };
  std::vector<std::string> unexpected;  // merging with the verification's report drops these
  const auto supply = [&](const Report&, const checkpoint::RestoreTargets::Fill& fill) {
    unexpected = fill(targets, {}).unexpected;
  };
  auto restored = checkpoint::restore_step(checkpoint::Run(*this), step, {plan, supply}, options);
  if (restored) restored->report.unexpected = std::move(unexpected);
  return restored;
}

}  // namespace headrace
