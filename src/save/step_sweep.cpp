#include "step_sweep.hpp"

#include <fcntl.h>

#include <algorithm>
#include <ranges>

#include "crc32c.hpp"
#include "durable.hpp"
#include "fail.hpp"
#include "handles.hpp"
#include "manifest.hpp"
#include "model.hpp"
#include "names.hpp"
#include "step_names.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// A save reads the headers of at most this many kept steps, so a large `keep` costs it no more.
constexpr std::uint64_t most_inspected_steps = 8;

void write_marker(const fs::path& path, const Runtime& runtime) {
  if (is_url(path)) {
    const auto store = runtime.open(path, Opening::draft);
    store->reserve({0, 0});
    return store->sync();
  }
  const Descriptor created(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!created && errno != EEXIST) throw system_failure(path.string(), "create", errno);
  sync_folder(path.parent_path());
}

void remove_shard(const fs::path& shard, const Runtime& runtime) {
  std::error_code ignored;
  const fs::path linked = fs::read_symlink(shard, ignored);
  if (linked.filename() == name_on_drive(shard) && is_taken(linked.parent_path())) {
    remove_file(linked);
    sync_folder(linked.parent_path());  // once the link has gone, nothing would find it again
  }
  remove_file(shard, runtime);
}

// Each sync keeps a loss of power from undoing one stage but not the next: a manifest must not
// return without its shards, nor a shard without its marker.
void remove_files(const fs::path& folder, const Draft::Names& shards, const Draft::Names& markers,
                  const Runtime& runtime) {
  if (!shards.empty()) sync_folder(folder);
  for (const std::string& name : shards) remove_shard(inside(folder, name), runtime);
  if (!markers.empty()) sync_folder(folder);
  for (const std::string& name : markers) remove_file(inside(folder, name), runtime);
}

// A folder in which the user keeps a file stays.
void remove_if_empty(const fs::path& folder) {
  if (!is_url(folder)) ::rmdir(folder.c_str());
}

// A shard's header is written last. A shard that cannot be read may be on an unmounted drive.
bool is_unfinished(const fs::path& shard, const Runtime& runtime) {
  try {
    const Shard opened(runtime.open(shard), Verify::always, nullptr);
    return false;
  } catch (const Error& error) {
    return is_damage(error) &&
           (error.kind() == ErrorKind::format || error.kind() == ErrorKind::checksum);
  }
}

// The shards and uncommitted markers that no manifest needs and no running save may still commit.
Draft::Names dead_files(const StepFolder& step, Draft& draft, const Runtime& runtime) {
  Draft::Names files;
  Draft::Names live;
  Draft::Names doubtful;  // version 1 had no markers, so only a shard itself can tell
  for (const auto& [name, generation] : step.generations) {
    const std::vector<std::string>& shards = generation.shards;
    if (generation.is_live) {
      live.insert(shards.begin(), shards.end());
    } else if (generation.has_uncommitted_marker) {
      files.insert(uncommitted_marker_name(name));
    } else if (step.state != StepState::committed) {
      if (commit_order_of(name) != 0) continue;
      doubtful.insert(shards.begin(), shards.end());
    }
    files.insert(shards.begin(), shards.end());
  }
  Draft::Names dead = draft.sift(step.folder, std::move(files), live);
  std::erase_if(dead, [&](const std::string& name) {
    return doubtful.contains(name) && !is_unfinished(inside(step.folder, name), runtime);
  });
  return dead;
}

void sweep(const StepFolder& step, Draft& draft, const Runtime& runtime) {
  // Without a readable manifest nothing can be removed, which matters only if something is left.
  const bool needs_no_sweep = step.state == StepState::committed && step.generations.size() < 2;
  if (step.is_link || (step.failure && needs_no_sweep)) return;
  if (step.failure) std::rethrow_exception(step.failure);
  Draft::Names shards = dead_files(step, draft, runtime);
  Draft::Names markers;
  for (const auto& [name, generation] : step.generations) {
    if (!generation.has_uncommitted_marker && !generation.has_damaged_marker) continue;
    const std::string uncommitted = uncommitted_marker_name(name);
    const bool is_marker_dead = shards.erase(uncommitted) > 0;
    const bool goes_whole =
        !generation.is_live &&
        std::ranges::all_of(generation.shards, [&](auto& each) { return shards.contains(each); });
    if (generation.has_uncommitted_marker && (generation.is_live || (goes_whole && is_marker_dead)))
      markers.insert(uncommitted);
    if (generation.has_damaged_marker && goes_whole) markers.insert(damaged_marker_name(name));
  }
  remove_files(step.folder, shards, markers, runtime);
  if (step.state != StepState::committed) remove_if_empty(step.folder);
}

void remove_step(const StepFolder& step, Draft& draft, const Runtime& runtime) {
  if (step.is_link) return remove_file(step.folder);
  Draft::Names shards;
  Draft::Names markers;
  for (const auto& [name, generation] : step.generations) {
    if (!generation.is_live && generation.has_uncommitted_marker) continue;  // of another save
    mark_uncommitted(step.folder, name, draft, runtime);
    shards.insert(generation.shards.begin(), generation.shards.end());
    markers.insert(uncommitted_marker_name(name));
    if (generation.has_damaged_marker) markers.insert(damaged_marker_name(name));
  }
  remove_file(inside(step.folder, manifest_name), runtime);
  remove_files(step.folder, shards, markers, runtime);
  remove_if_empty(step.folder);
}

bool is_known_damaged(const StepFolder& step) {
  return step.failure || std::ranges::any_of(step.generations, [](const auto& each) {
           return each.second.is_live &&
                  (each.second.has_damaged_marker || each.second.shards.empty());
         });
}

// Finds a damaged manifest and a missing or truncated shard, but reads no tensor.
bool has_sound_headers(const StepFolder& step, const Runtime& runtime) {
  try {
    Model(inside(step.folder, manifest_name), runtime, {.verify = Verify::always}).open_all();
    return true;
  } catch (const Error& error) {
    if (is_damage(error)) record_damage(step, true, runtime);
    return false;
  }
}

// A step that fails must not keep the others from their turn. Throws the last failure.
void try_each(const auto& steps, const auto& action) {
  std::exception_ptr failure;
  for (const StepFolder& step : steps) {
    try {
      action(step);
    } catch (const Error&) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

void mark_uncommitted(const fs::path& folder, std::string_view generation, Draft& draft,
                      const Runtime& runtime) {
  const fs::path marker = inside(folder, uncommitted_marker_name(generation));
  // A bucket's draft lets a sweep remove only the new files that it knows to be its own.
  write_marker(is_url(marker) ? draft.new_file(marker) : marker, runtime);
}

void record_damage(const StepFolder& step, bool is_damaged, const Runtime& runtime) {
  for (const auto& [name, generation] : step.generations) {
    if (step.is_link || !generation.is_live || generation.has_damaged_marker == is_damaged)
      continue;
    const fs::path marker = inside(step.folder, damaged_marker_name(name));
    try {
      is_damaged ? write_marker(marker, runtime) : remove_file(marker, runtime);
    } catch (const Error&) {
      return;  // a read-only run must still restore
    }
  }
}

std::string name_on_drive(const fs::path& shard) {
  const std::string step = real_path(shard.parent_path()).string();
  return fmt::format("{:08x}-{}.shard", crc32c(std::as_bytes(std::span(step))),
                     fs::path(plain_name(shard.native())).stem().string());
}

void sweep_steps(const std::vector<StepFolder>& steps, Draft& draft, const Runtime& runtime) {
  try_each(steps, [&](const StepFolder& step) { sweep(step, draft, runtime); });
}

void sweep_step(const fs::path& folder, const std::vector<std::string>& names, Draft& draft,
                const Runtime& runtime) {
  sweep(describe_step(folder, names, runtime), draft, runtime);
}

void drop_old_steps(const std::vector<StepFolder>& earlier, std::uint64_t saved, std::uint64_t keep,
                    Draft& draft, const Runtime& runtime) {
  const auto may_go = [&](const StepFolder& step) {
    return step.state == StepState::committed && step.number < saved;
  };
  if (std::cmp_less(std::ranges::count_if(earlier, may_go), keep)) return;
  std::uint64_t kept = 1;
  try_each(std::views::reverse(earlier), [&](const StepFolder& step) {
    if (!may_go(step)) return;
    if (kept >= keep) {
      // In a bucket, or by hand, the step may have been replaced or removed since the listing.
      const StepFolder now = read_step(parent_of(step.folder), step.number, runtime);
      if (may_go(now) && now.commit_order == step.commit_order) remove_step(now, draft, runtime);
    } else if (!step.is_stale && !is_known_damaged(step) &&
               (kept > most_inspected_steps || has_sound_headers(step, runtime))) {
      ++kept;
    }
  });
}

}  // namespace headrace
