#include "run_folder.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <numeric>

#include "durable.hpp"
#include "fail.hpp"
#include "file_permissions.hpp"
#include "manifest.hpp"
#include "names.hpp"
#include "per_process.hpp"
#include "step_names.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// Listing every step in every save would take quadratic time over a run that keeps them all. So
// after a listing, one save for each this many steps goes without.
constexpr std::size_t steps_per_unlisted_save = 16;

// What this process's last save to a run left for its next one.
struct LastSave {
  std::uint64_t commit_order = 0;
  std::size_t unlisted_saves_left = 0;
};

// Stores `next` for the run, and returns what was stored before.
LastSave exchange_last_save(const fs::path& run, LastSave next) {
  struct Runs {
    std::mutex mutex;
    std::map<fs::path, LastSave> by_folder;
  };
  static auto* const all = new PerProcess<Runs>();
  Runs& runs = all->get();
  const std::lock_guard lock(runs.mutex);
  const LastSave before = std::exchange(runs.by_folder[run], next);
  if (next.unlisted_saves_left == 0) runs.by_folder.erase(run);
  return before;
}

// The run's own record decides, so a wrong clock does no harm. The clock keeps the order right
// between folders, as when a run that was begun in an empty folder is copied over an older one.
std::uint64_t next_commit_order(const std::vector<StepFolder>& steps, std::uint64_t last) {
  const auto now = std::chrono::duration_cast<std::chrono::milliseconds>(
      std::chrono::system_clock::now().time_since_epoch());
  auto order =
      std::max(last + 1, static_cast<std::uint64_t>(std::max<std::int64_t>(now.count(), 0)));
  for (const StepFolder& step : steps) {
    for (const auto& [name, generation] : step.generations)
      order = std::max(order, commit_order_of(name) + 1);
  }
  return order;
}

// The largest go first, each to the shard that has least.
std::vector<NewShard> split_evenly(const std::vector<Outgoing>& tensors, std::size_t count) {
  std::vector<const Outgoing*> by_size(tensors.size());
  std::iota(by_size.begin(), by_size.end(), tensors.data());
  std::ranges::stable_sort(by_size, std::greater(), [](auto* each) { return each->info.bytes(); });
  std::vector<NewShard> shards(count);
  std::vector<std::uint64_t> sizes(count);
  for (const Outgoing* tensor : by_size) {
    const auto least = std::ranges::min_element(sizes);
    *least += tensor->info.bytes();
    shards[static_cast<std::size_t>(least - sizes.begin())].tensors.push_back(tensor);
  }
  for (NewShard& shard : shards) std::ranges::sort(shard.tensors);
  return shards;
}

// The link comes first, since only links lead a sweep to files on other drives.
fs::path link_to_drive(const fs::path& shard, const fs::path& drive) {
  make_folders(drive);
  fs::path linked = drive / name_on_drive(shard);
  if (::symlink(linked.c_str(), shard.c_str()) != 0) {
    throw system_failure(shard.string(), "make a link", errno);
  }
  sync_folder(shard.parent_path());
  return linked;
}

void write_step(const fs::path& folder, const std::string& generation,
                const std::vector<fs::path>& drives, Draft& draft, const Metadata& metadata,
                const std::vector<Outgoing>& tensors, const WriteContext& context) {
  if (std::error_code ignored; fs::is_symlink(folder, ignored)) {
    fail(ErrorKind::storage, "{}: is a link, which may lead to another run; remove it",
         folder.string());
  }
  make_folders(folder);
  mark_uncommitted(folder, generation, draft, context.runtime);
  auto shards = split_evenly(tensors, std::max<std::size_t>(1, drives.size()));
  Manifest manifest{.metadata = metadata};
  // Shards on other drives do not pass through the draft, which sees to the others' permissions.
  std::optional<Permissions> replaced;
  if (!drives.empty())
    replaced = ReplacedPermissions().find(folder / state_shards.name(generation, 1, 1));
  for (std::size_t i = 0; i < shards.size(); ++i) {
    manifest.files.push_back({state_shards.name(generation, i + 1, shards.size())});
    const fs::path path = inside(folder, context.file_name(manifest.files[i].name));
    shards[i].path = drives.empty() ? draft.new_file(path) : link_to_drive(path, drives[i]);
    if (replaced) create_file(shards[i].path, S_IRUSR | S_IWUSR);
  }
  write_shards(shards, context);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    Manifest::File& file = manifest.files[i];
    if (replaced) set_permissions(shards[i].path, *replaced);
    drives.empty() ? draft.place(shards[i].path, inside(folder, context.file_name(file.name)))
                   : sync_folder(drives[i]);
    file.digest = shards[i].digest;
    for (const Outgoing* tensor : shards[i].tensors) {
      const Shape& shape = tensor->info.shape;
      file.parts.push_back({manifest.tensors.size(), {Shape(shape.size()), shape}});
      manifest.tensors.push_back(tensor->info);
    }
  }
  draft.commit(inside(folder, manifest_name), manifest_text(manifest, folder.string()));
}

}  // namespace

void publish_step(const fs::path& run, const CheckpointOptions& options, std::uint64_t step,
                  const Metadata& metadata, const std::vector<Outgoing>& tensors,
                  const WriteContext& context) {
  make_folders(run);
  const Runtime& runtime = context.runtime;
  const LastSave last = exchange_last_save(run, {});  // so the save after a failure lists the run
  const bool lists_run = options.keep || last.unlisted_saves_left == 0 ||
                         (!is_url(run) && is_draft_begun(run, steps_draft_subject));
  const auto draft = begin_draft(run, steps_draft_subject, context);
  const std::vector<StepFolder> earlier =
      lists_run ? list_steps(run, runtime) : std::vector{read_step(run, step, runtime)};
  const fs::path folder = inside(run, step_name(step));
  const std::uint64_t order = next_commit_order(earlier, last.commit_order);
  const std::string generation = new_generation(order);
  bool is_begun = false;
  bool is_saved = false;
  const auto sweep = [&] {
    if (!is_begun) return sweep_steps(earlier, *draft, runtime);
    if (is_saved) remove_file(inside(folder, uncommitted_marker_name(generation)), runtime);
    sweep_steps({read_step(run, step, runtime)}, *draft, runtime);
    if (is_saved && options.keep) drop_old_steps(earlier, step, *options.keep, *draft, runtime);
  };
  draft->between_sweeps(sweep, [&] {
    is_begun = true;
    sync_folder(run);  // after a loss of power, only the draft explains an empty step folder
    write_step(folder, generation, options.drives, *draft, metadata, tensors, context);
    is_saved = true;
  });
  exchange_last_save(run, {order, lists_run ? earlier.size() / steps_per_unlisted_save
                                            : last.unlisted_saves_left - 1});
}

}  // namespace headrace
