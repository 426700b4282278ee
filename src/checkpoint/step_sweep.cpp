#include "checkpoint/step_sweep.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "format/manifest.hpp"
#include "format/names.hpp"
#include "model/model_reader.hpp"
#include "util/error.hpp"

namespace headrace::checkpoint {
namespace {

// A save reads the headers of at most this many kept steps, so a large `keep` costs it no more.
constexpr std::uint64_t max_inspected_steps = 8;

// Whether a shard lacks a valid header, which is written last. One that cannot be read at all does
// not count, since it may be on an unmounted drive.
bool is_unfinished(const storage::Location& shard, storage::Backend& storage) {
  try {
    const model::Shard opened(storage.open(shard, storage::Opening::immutable), Verify::always);
    return false;
  } catch (const Error& error) {
    return is_damage(error) &&
           (error.kind() == ErrorKind::format || error.kind() == ErrorKind::checksum);
  }
}

SweepPlan plan_step_sweep(const StepFolder& step, storage::Backend& storage) {
  SweepPlan plan{step.folder};
  FileNames unmarked;  // version 1 had no markers, so only a shard's header shows if it is finished
  for (const auto& [name, generation] : step.generations) {
    const FileNames shards(generation.shards.begin(), generation.shards.end());
    const std::string uncommitted = format::uncommitted_marker_name(name);
    if (generation.has_damaged_marker && !generation.is_live)
      plan.markers[format::damaged_marker_name(name)] = shards;
    if (generation.is_live) {
      plan.live.insert(shards.begin(), shards.end());
      if (generation.has_uncommitted_marker) plan.markers[uncommitted] = {};
    } else if (generation.has_uncommitted_marker) {
      // The marker is a candidate too, since a running save may have written no shard yet.
      plan.candidates.insert(uncommitted);
      (plan.markers[uncommitted] = shards).insert(uncommitted);
    } else if (step.state != StepState::committed) {
      if (format::commit_order_of(name) != 0) continue;  // the step has lost its manifest
      unmarked.insert(shards.begin(), shards.end());
    }
    plan.candidates.insert(shards.begin(), shards.end());
  }
  plan.must_stay = [unmarked, &step, &storage](const std::string& name) {
    return unmarked.contains(name) && !is_unfinished(step.folder / name, storage);
  };
  return plan;
}

void sweep_step(const StepFolder& step, Commit& commit) {
  // Without a readable manifest nothing can be removed, which matters only if something is left.
  const bool needs_no_sweep = step.state == StepState::committed && step.generations.size() < 2;
  if (step.is_link || (step.failure && needs_no_sweep)) return;
  if (step.failure) std::rethrow_exception(step.failure);
  commit.sweep(plan_step_sweep(step, commit.storage()));
  if (step.state != StepState::committed) commit.storage().remove_empty_folder(step.folder);
}

// Finds a damaged manifest and a missing or truncated shard, but reads no tensor.
bool has_valid_headers(const StepFolder& step, Runtime& runtime) {
  try {
    model::ModelReader(step.folder / format::manifest_name, runtime, {.verify = Verify::always})
        .open_all();
    return true;
  } catch (const Error& error) {
    if (is_damage(error)) record_damage(step, &error, runtime.storage());
    return false;
  }
}

double read_metric(const StepFolder& step, storage::Backend& storage) {
  try {
    return parse_number<double>(read_manifest(step.folder, storage).metadata[metric_key])
        .value_or(NAN);
  } catch (const Error& error) {
    if (!is_damage(error)) throw;  // the step may be the best
    return NAN;
  }
}

// The numbers of the `count` steps with the lowest metrics. Of equal steps, the lower one is best.
std::set<std::uint64_t> best_steps(const std::vector<StepFolder>& earlier, const StepFolder& saved,
                                   std::uint64_t count, Metrics& metrics, Runtime& runtime) {
  Metrics present;
  std::map<std::pair<double, std::uint64_t>, const StepFolder*> ranked;
  const auto rank = [&](const StepFolder& step) {
    if (step.state != StepState::committed || is_known_damaged(step)) return;
    const auto known = metrics.find(step.position());
    const double metric = present[step.position()] =
        known == metrics.end() ? read_metric(step, runtime.storage()) : known->second;
    if (!std::isnan(metric)) ranked[{metric, step.number}] = &step;
  };
  for (const StepFolder& step : earlier) {
    if (step.number != saved.number) rank(step);
  }
  rank(saved);
  metrics = std::move(present);
  std::set<std::uint64_t> best;
  for (std::uint64_t sound = 0; const auto& [key, step] : ranked) {
    if (sound == count) break;
    best.insert(step->number);
    if (sound >= max_inspected_steps || has_valid_headers(*step, runtime)) ++sound;
  }
  return best;
}

// Calls `action` for every step, even if it fails for some, and then throws the last failure.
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

void record_damage(const StepFolder& step, const Error* damage, storage::Backend& storage) {
  const bool is_damaged = damage != nullptr;
  if (is_damaged && damage->kind() == ErrorKind::not_found) return;
  for (const auto& [name, generation] : step.generations) {
    if (step.is_link || !generation.is_live || generation.has_damaged_marker == is_damaged)
      continue;
    const storage::Location marker = step.folder / format::damaged_marker_name(name);
    try {
      is_damaged ? storage.create_empty(marker) : storage.remove(marker);
    } catch (const Error&) {
      return;  // a read-only run must still restore
    }
  }
}

void sweep_steps(const std::vector<StepFolder>& steps, Commit& commit) {
  try_each(steps, [&](const StepFolder& step) { sweep_step(step, commit); });
}

void remove_step(const StepFolder& step, Commit& commit) {
  storage::Backend& storage = commit.storage();
  if (step.is_link) return storage.remove(step.folder);
  FileNames shards;
  FileNames markers;
  for (const auto& [name, generation] : step.generations) {
    if (!generation.is_live && generation.has_uncommitted_marker) continue;  // of another save
    commit.write_marker(step.folder / format::uncommitted_marker_name(name));
    shards.insert(generation.shards.begin(), generation.shards.end());
    markers.insert(format::uncommitted_marker_name(name));
    if (generation.has_damaged_marker) markers.insert(format::damaged_marker_name(name));
  }
  storage.remove(step.folder / format::manifest_name);
  commit.remove(step.folder, shards, markers);
  storage.remove_empty_folder(step.folder);
}

bool inherit_metric(Metadata& metadata, const storage::Location& run, std::uint64_t number,
                    storage::Backend& storage) {
  if (metadata.contains(metric_key)) return false;
  const double metric = read_metric({.folder = run / format::step_name(number)}, storage);
  const auto is_stale = [&](const StepFolder& step) {
    return step.number == number && step.is_stale;
  };
  if (std::isnan(metric) || std::ranges::any_of(list_steps(run, storage), is_stale)) return false;
  metadata[metric_key] = fmt::format("{}", metric);
  return true;
}

void drop_old_steps(const std::vector<StepFolder>& earlier, const StepFolder& saved,
                    const CheckpointOptions& options, Metrics& metrics, Commit& commit,
                    Runtime& runtime) {
  const auto is_droppable = [&](const StepFolder& step) {
    return step.state == StepState::committed && step.number < saved.number;
  };
  const std::uint64_t keep = options.keep.value();
  if (std::cmp_less(std::ranges::count_if(earlier, is_droppable), keep)) return;
  const auto best = options.keep_best
                        ? best_steps(earlier, saved, *options.keep_best, metrics, runtime)
                        : std::set<std::uint64_t>();
  if (options.keep_best && best.empty()) return;  // with no metric, any step may be the best
  std::uint64_t kept = 1;
  try_each(std::views::reverse(earlier), [&](const StepFolder& step) {
    if (!is_droppable(step)) return;
    if (kept >= keep) {
      if (best.contains(step.number) ||
          (options.keep_every && step.number % *options.keep_every == 0))
        return;
      // In a bucket, or by hand, the step may have been replaced or removed since the listing.
      const StepFolder now = read_step(step.folder.parent(), step.number, runtime.storage());
      if (is_droppable(now) && now.commit_order == step.commit_order) remove_step(now, commit);
    } else if (!step.is_stale && !is_known_damaged(step) &&
               (kept > max_inspected_steps || has_valid_headers(step, runtime))) {
      ++kept;
    }
  });
}

}  // namespace headrace::checkpoint
