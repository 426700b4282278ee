#include "checkpoint/run.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>

#include "checkpoint/origin.hpp"
#include "checkpoint/save_queue.hpp"
#include "checkpoint/step_sweep.hpp"
#include "engine/store_copier.hpp"
#include "format/names.hpp"
#include "model/folder.hpp"
#include "model/shard.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"

namespace headrace::checkpoint {
namespace {

// Listing every step in every save would take quadratic time over a run that keeps them all. So
// after a listing of N steps, the next N / steps_per_unlisted_save saves skip the listing.
constexpr std::size_t steps_per_unlisted_save = 16;

std::atomic<std::uint64_t> order_to_exceed = 0;

// What this process's last save to a run left for its next one.
struct LastSave {
  std::uint64_t commit_order = 0;
  std::size_t unlisted_saves_left = 0;
  Metrics metrics;
};

// Stores `next` for the run, and returns what was stored before.
LastSave exchange_last_save(const storage::Location& run, const LastSave& next) {
  struct Runs {
    std::mutex mutex;
    std::map<storage::Location, LastSave> by_folder;
  };
  auto& runs = one_per_process<Runs>();
  const std::lock_guard lock(runs.mutex);
  LastSave before = std::exchange(runs.by_folder[run], next);
  if (next.unlisted_saves_left == 0 && next.metrics.empty()) runs.by_folder.erase(run);
  return before;
}

// The order is higher than any in the run, so a wrong clock does no harm. The clock keeps the order
// right between folders, as when a run that began in an empty folder is copied over an older one.
std::uint64_t next_commit_order(const std::vector<StepFolder>& steps, std::uint64_t last) {
  const auto now = std::chrono::duration_cast<std::chrono::milliseconds>(
      std::chrono::system_clock::now().time_since_epoch());
  auto order =
      std::max(last + 1, static_cast<std::uint64_t>(std::max<std::int64_t>(now.count(), 0)));
  for (const StepFolder& step : steps) {
    for (const auto& [name, generation] : step.generations)
      order = std::max(order, format::commit_order_of(name) + 1);
  }
  return order;
}

void copy_step(const StepFolder& step, const Run& mirror, const WriteContext& context) {
  storage::Backend& storage = context.storage();
  const auto live =
      std::ranges::find_if(step.generations, [](const auto& each) { return each.second.is_live; });
  if (live == step.generations.end()) return;
  // A later save may remove the step at any time, but an open file stays readable.
  std::string manifest = model::read_listing(step.folder / format::manifest_name, storage);
  std::map<std::string, std::unique_ptr<storage::Store>> shards;
  for (const std::string& name : live->second.shards)
    shards[name] = context.runtime.open(step.folder / name);
  if (has_changed(step, storage)) return;
  commit_step(mirror, step.number, live->first, context, [&](NewStep& copy) {
    engine::StoreCopier copier(context.runtime);
    for (const auto& [name, source] : shards) {
      const auto out = context.runtime.open(copy.commit.add_file(copy.folder / name),
                                            storage::Opening::write_once);
      copier.run(*source, out.get());
      out->sync();
    }
    if (copy.replaces) {  // the run's own folder may never have had the replaced step
      const std::string name = step.folder.redacted();
      format::Manifest parsed = format::parse_manifest(manifest, name);
      if (inherit_metric(parsed.metadata, mirror.folder, step.number, storage))
        manifest = format::manifest_text(parsed, name);
    }
    copy.commit.publish_with_listing(copy.folder / format::manifest_name, manifest);
  });
}

void copy_new_steps(const Run& run, std::uint64_t saved, const WriteContext& context) {
  storage::Backend& storage = context.storage();
  Run mirror = run;
  mirror.folder = run.mirror.value();
  std::set<decltype(StepFolder().position())> mirrored;
  const std::vector<StepFolder> before = list_steps(mirror.folder, storage);
  for (const StepFolder& step : before) {
    if (step.state == StepState::committed) mirrored.insert(step.position());
  }
  for (const StepFolder& step : list_steps(run.folder, storage)) {
    const auto next = mirrored.lower_bound(step.position());
    const bool is_wanted =
        next == mirrored.end() || (step.number == saved && *next != step.position());
    try {
      if (!is_wanted || step.state != StepState::committed || is_known_damaged(step)) continue;
      check_same_origin(step, before, storage);
      copy_step(step, mirror, context);
    } catch (const Error&) {
      if (!has_changed(step, storage)) throw;
    }
  }
}

}  // namespace

Run::Run(const Checkpoints& checkpoints)
    : folder(storage::Location::from_text(checkpoints.folder_)), options(checkpoints.options_) {
  if (options.mirror) mirror = storage::Location::from_text(options.mirror->string());
}

void commit_step(const Run& run, std::uint64_t number, const std::optional<std::string>& generation,
                 const WriteContext& context, const std::function<void(NewStep&)>& write) {
  storage::Backend& storage = context.storage();
  check_mounted(run.folder);
  storage.make_folders(run.folder);
  LastSave last = exchange_last_save(run.folder, {});  // so the save after a failure lists the run
  const bool lists_run = run.options.keep || last.unlisted_saves_left == 0 ||
                         storage.has_unfinished_commit(run.folder, run_commit_subject);
  Commit commit(run.folder, run_commit_subject, context);
  const std::vector<StepFolder> earlier = lists_run
                                              ? list_steps(run.folder, storage)
                                              : std::vector{read_step(run.folder, number, storage)};
  last.commit_order =
      next_commit_order(earlier, std::max(last.commit_order, order_to_exceed.load()));
  NewStep step{run.folder / format::step_name(number),
               generation.value_or(format::new_generation(last.commit_order)), commit};
  step.replaces = std::ranges::any_of(earlier, [&](const StepFolder& each) {
    return each.number == number && each.state == StepState::committed;
  });
  const storage::Location marker = step.folder / format::uncommitted_marker_name(step.generation);
  bool is_begun = false;
  bool is_saved = false;
  const auto sweep = [&] {
    if (!is_begun) return sweep_steps(earlier, commit);
    if (step.has_running_writers) fail(ErrorKind::storage, "a rank may still be writing");
    if (is_saved) storage.remove(marker);
    const StepFolder now = read_step(run.folder, number, storage);
    sweep_steps({now}, commit);
    if (is_saved && run.options.keep)
      drop_old_steps(earlier, now, run.options, last.metrics, commit, context.runtime);
  };
  commit.run_between_sweeps(sweep, [&] {
    is_begun = true;
    // After a loss of power, only the trace of an unfinished commit explains an empty step folder.
    storage.sync_folder(run.folder);
    if (model::is_link(step.folder)) {
      fail(ErrorKind::storage, "{}: is a link, which may lead to another run; remove it",
           step.folder.redacted());
    }
    storage.make_folders(step.folder);
    commit.write_marker(marker);
    write(step);
    is_saved = true;
  });
  last.unlisted_saves_left =
      lists_run ? earlier.size() / steps_per_unlisted_save : last.unlisted_saves_left - 1;
  exchange_last_save(run.folder, last);
}

void commit_after(const StepFolder& step) {
  order_to_exceed = std::max(order_to_exceed.load(), step.commit_order.value_or(0));
}

void update_mirror(const Run& run, std::uint64_t saved, Runtime& runtime, Report& report) {
  struct Copies {
    std::mutex mutex;  // they take turns, since a bucket has no lock
    std::map<storage::Location, Save> last_failure_by_run;
  };
  auto& copies = one_per_process<Copies>();
  const std::lock_guard lock(copies.mutex);
  if (const auto earlier = copies.last_failure_by_run.extract(run.folder))
    PendingSave::of(earlier.mapped()).is_error_seen = true;
  engine::ReportBuilder copied;
  try {
    copy_new_steps(run, saved, {runtime, copied});
  } catch (const std::exception& error) {
    const std::string message =
        fmt::format("Step {} was saved, but not copied to the mirror {}: {}.", saved,
                    run.mirror->redacted(), error.what());
    copied.fallback({"mirror_failed", message, "The next save tries again."});
    copies.last_failure_by_run.emplace(run.folder, record_failed_save(message));
  }
  report.merge(copied.report(), Report::Merge::same_bytes);
}

Error unlisted_mirror(const Error& cause) {
  return with_message(cause, fmt::format("the run's mirror may hold newer steps, but cannot be "
                                         "listed: {}; try again, or leave out the mirror to use "
                                         "only the folder's steps",
                                         cause.what()));
}

}  // namespace headrace::checkpoint
