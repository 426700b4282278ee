// The public Checkpoints class, and saving a step to the folder of a run.
#include "headrace/checkpoints.hpp"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <numeric>

#include "checkpoint/commit.hpp"
#include "checkpoint/restore.hpp"
#include "checkpoint/save_job.hpp"
#include "checkpoint/step_sweep.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "model/folder.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"

namespace headrace::checkpoint {
namespace {

namespace fs = std::filesystem;

// Listing every step in every save would take quadratic time over a run that keeps them all. So
// after a listing of N steps, the next N / steps_per_unlisted_save saves skip the listing.
constexpr std::size_t steps_per_unlisted_save = 16;

// What this process's last save to a run left for its next one.
struct LastSave {
  std::uint64_t commit_order = 0;
  std::size_t unlisted_saves_left = 0;
};

// Stores `next` for the run, and returns what was stored before.
LastSave exchange_last_save(const storage::Location& run, LastSave next) {
  struct Runs {
    std::mutex mutex;
    std::map<storage::Location, LastSave> by_folder;
  };
  static auto* const all = new PerProcess<Runs>();
  Runs& runs = all->get();
  const std::lock_guard lock(runs.mutex);
  const LastSave before = std::exchange(runs.by_folder[run], next);
  if (next.unlisted_saves_left == 0) runs.by_folder.erase(run);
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

// Assigns the tensors from the largest down, each to the shard that is smallest so far.
std::vector<NewShard> split_evenly(const std::vector<SaveTensor>& tensors, std::size_t count) {
  std::vector<const SaveTensor*> by_size(tensors.size());
  std::iota(by_size.begin(), by_size.end(), tensors.data());
  std::ranges::stable_sort(by_size, std::greater(), [](auto* each) { return each->info.bytes(); });
  std::vector<NewShard> shards(count);
  std::vector<std::uint64_t> sizes(count);
  for (const SaveTensor* tensor : by_size) {
    const auto smallest = std::ranges::min_element(sizes);
    *smallest += tensor->info.bytes();
    shards[static_cast<std::size_t>(smallest - sizes.begin())].tensors.push_back(tensor);
  }
  for (NewShard& shard : shards) std::ranges::sort(shard.tensors);
  return shards;
}

void write_step(const storage::Location& folder, const std::string& generation,
                const std::vector<fs::path>& drives, Commit& commit, const Metadata& metadata,
                const std::vector<SaveTensor>& tensors, const WriteContext& context) {
  if (model::is_link(folder)) {
    fail(ErrorKind::storage, "{}: is a link, which may lead to another run; remove it",
         folder.redacted());
  }
  context.storage().make_folders(folder);
  commit.write_marker(folder / format::uncommitted_marker_name(generation));
  auto shards = split_evenly(tensors, std::max<std::size_t>(1, drives.size()));
  format::Manifest manifest{.metadata = metadata};
  for (std::size_t i = 0; i < shards.size(); ++i) {
    manifest.files.push_back({format::state_shards.name(generation, i + 1, shards.size())});
    const storage::Location target = folder / context.file_name(manifest.files[i].name);
    shards[i].location =
        drives.empty() ? commit.add_file(target) : commit.add_file_on_drive(target, drives[i]);
  }
  write_shards(shards, context);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    format::Manifest::File& file = manifest.files[i];
    file.digest = shards[i].digest;
    for (const SaveTensor* tensor : shards[i].tensors) {
      const Shape& shape = tensor->info.shape;
      file.tiles.push_back({manifest.tensors.size(), {Shape(shape.size()), shape}});
      manifest.tensors.push_back(tensor->info);
    }
  }
  commit.publish_with_listing(folder / format::manifest_name,
                              format::manifest_text(manifest, folder.redacted()));
}

// Writes a step and commits it, and then drops the steps that are not kept.
void save_step(const storage::Location& run, const CheckpointOptions& options, std::uint64_t step,
               const Metadata& metadata, const std::vector<SaveTensor>& tensors,
               const WriteContext& context) {
  storage::Backend& storage = context.storage();
  storage.make_folders(run);
  const LastSave last = exchange_last_save(run, {});  // so the save after a failure lists the run
  const bool lists_run = options.keep || last.unlisted_saves_left == 0 ||
                         storage.has_unfinished_commit(run, run_commit_subject);
  Commit commit(run, run_commit_subject, context);
  const std::vector<StepFolder> earlier =
      lists_run ? list_steps(run, storage) : std::vector{read_step(run, step, storage)};
  const storage::Location folder = run / format::step_name(step);
  const std::uint64_t order = next_commit_order(earlier, last.commit_order);
  const std::string generation = format::new_generation(order);
  bool is_begun = false;
  bool is_saved = false;
  const auto sweep = [&] {
    if (!is_begun) return sweep_steps(earlier, commit);
    if (is_saved) storage.remove(folder / format::uncommitted_marker_name(generation));
    sweep_steps({read_step(run, step, storage)}, commit);
    if (is_saved && options.keep)
      drop_old_steps(earlier, step, *options.keep, commit, context.runtime);
  };
  commit.run_between_sweeps(sweep, [&] {
    is_begun = true;
    // After a loss of power, only the trace of an unfinished commit explains an empty step folder.
    storage.sync_folder(run);
    write_step(folder, generation, options.drives, commit, metadata, tensors, context);
    is_saved = true;
  });
  exchange_last_save(run, {order, lists_run ? earlier.size() / steps_per_unlisted_save
                                            : last.unlisted_saves_left - 1});
}

}  // namespace
}  // namespace headrace::checkpoint

namespace headrace {

Checkpoints::Checkpoints(const std::filesystem::path& folder, CheckpointOptions options)
    : options_(std::move(options)) {
  const storage::Location run = storage::Location::parse(folder).absolute();
  folder_ = run.text();
  if (options_.keep == 0) fail(ErrorKind::argument, "keep must be at least 1");
  for (std::filesystem::path& given : options_.drives) {
    const storage::Location drive = storage::Location::parse(given).absolute();
    if (!drive.is_local() || !run.is_local())
      fail(ErrorKind::argument, "drives are local folders, and serve only a run in a local folder");
    given = drive.path();
  }
}

Save Checkpoints::save(std::uint64_t step, const std::map<std::string, Tensor>& tensors,
                       const SaveOptions& options) const {
  const storage::Location run = storage::Location::from_text(folder_);
  return checkpoint::start_save(run, checkpoint::save_tensors_of(tensors, options.stream), options,
                                std::bind_front(checkpoint::save_step, run, options_, step,
                                                checkpoint::metadata_to_save(options)));
}

std::vector<std::uint64_t> Checkpoints::steps(const std::optional<Engine>& engine) const {
  return checkpoint::committed_steps(storage::Location::from_text(folder_),
                                     Runtime::of(engine::engine_or_shared(engine)).storage());
}

std::filesystem::path Checkpoints::folder_of(std::uint64_t step) const {
  return (storage::Location::from_text(folder_) / format::step_name(step)).text();
}

std::optional<Restored> Checkpoints::restore(const std::map<std::string, Tensor>& targets,
                                             std::optional<std::uint64_t> step,
                                             const LoadOptions& options) const {
  const auto plan = [&](const checkpoint::OpenStep&) {
    checkpoint::RestoreTargets::Conversions dtypes;
    dtypes.reserve(targets.size());
    for (const auto& [name, target] : targets) dtypes.emplace_back(name, target.dtype);
    return dtypes;
  };
  std::vector<std::string> unexpected;  // merging with the verification's report drops these
  const auto supply = [&](const checkpoint::RestoreTargets::Fill& fill) {
    unexpected = fill(targets).unexpected;
  };
  auto restored = checkpoint::restore_step(storage::Location::from_text(folder_), step,
                                           {plan, supply}, options);
  if (restored) restored->report.unexpected = std::move(unexpected);
  return restored;
}

}  // namespace headrace
