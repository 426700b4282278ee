#include "run_folder.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "crc32c.hpp"
#include "durable.hpp"
#include "fail.hpp"
#include "folder.hpp"
#include "manifest.hpp"
#include "names.hpp"
#include "objects.hpp"
#include "shard.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view draft_subject = "steps";

// The name of a step's shard on another drive. It depends on where the run is, so that a copy of
// the run never removes the original's shards.
std::string name_on_drive(const fs::path& shard) {
  const std::string step = real_path(shard.parent_path()).string();
  return fmt::format("{:08x}-{}.shard", crc32c(std::as_bytes(std::span(step))),
                     fs::path(plain_name(shard.native())).stem().string());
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

// The names in each step's folder, from one listing.
std::map<std::uint64_t, std::vector<std::string>> remote_steps(const fs::path& run,
                                                               const Runtime& runtime) {
  std::map<std::uint64_t, std::vector<std::string>> steps;
  for (const ListedObject& object : objects_in(run, ObjectSpace::Reach::all, runtime)) {
    const std::size_t slash = object.name.find('/');
    const auto step = step_of(object.name.substr(0, slash));
    if (step && slash != std::string::npos) steps[*step].push_back(object.name.substr(slash + 1));
  }
  return steps;
}

void sweep_steps(const fs::path& run, Draft& draft, const Runtime& runtime) {
  if (is_url(run)) {
    for (const auto& [step, names] : remote_steps(run, runtime))
      sweep_step(inside(run, step_name(step)), names, draft, runtime);
    return;
  }
  // A step that cannot be swept must not keep the others from it.
  std::exception_ptr failure;
  for (const std::string& name : names_in(run)) {
    try {
      std::error_code ignored;
      if (step_of(name) && fs::is_directory(fs::symlink_status(run / name, ignored))) {
        sweep_step(run / name, names_in(run / name), draft, runtime);
      }
    } catch (const Error&) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Later steps are of a course that the run has left, and must not push out its present one.
void drop_old_steps(const fs::path& run, std::uint64_t saved, std::uint64_t keep,
                    const Runtime& runtime) {
  std::vector<std::uint64_t> steps = steps_in(run, runtime);
  std::erase_if(steps, [&](std::uint64_t step) { return step > saved; });
  for (std::size_t i = 0; steps.size() - i > keep; ++i) {
    // A link may lead to a step of another run.
    const fs::path folder = inside(run, step_name(steps[i]));
    std::error_code ignored;
    remove_file(fs::is_symlink(folder, ignored) ? folder : inside(folder, manifest_name), runtime);
  }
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

void write_step(const fs::path& folder, const std::vector<fs::path>& drives, Draft& draft,
                const Metadata& metadata, const std::vector<Outgoing>& tensors,
                const WriteContext& context) {
  if (std::error_code ignored; fs::is_symlink(folder, ignored)) {
    fail(ErrorKind::storage, "{}: is a link, which may lead to another run; remove it",
         folder.string());
  }
  make_folders(folder);
  auto shards = split_evenly(tensors, std::max<std::size_t>(1, drives.size()));
  Manifest manifest{.metadata = metadata};
  const std::string generation = unique_token();
  for (std::size_t i = 0; i < shards.size(); ++i) {
    manifest.files.push_back({state_shards.name(generation, i + 1, shards.size())});
    const fs::path path = inside(folder, context.file_name(manifest.files[i].name));
    shards[i].path = drives.empty() ? draft.new_file(path) : link_to_drive(path, drives[i]);
  }
  write_shards(shards, context);
  for (std::size_t i = 0; i < shards.size(); ++i) {
    Manifest::File& file = manifest.files[i];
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

void sweep_step(const fs::path& folder, const std::vector<std::string>& names, Draft& draft,
                const Runtime& runtime) {
  Draft::Names shards;
  std::set<std::string> generations;
  for (const std::string& name : names) {
    const auto generation = state_shards.generation_of(name);
    if (!generation) continue;
    generations.emplace(*generation);
    shards.insert(name);
  }
  const bool is_committed = std::ranges::binary_search(names, manifest_name);
  Draft::Names live;
  if (is_committed && generations.size() < 2) {
    live = shards;
  } else if (is_committed) {
    const fs::path path = inside(folder, manifest_name);
    const Manifest manifest = parse_manifest(read_listing(*runtime.open(path)), path.string());
    for (const Manifest::File& file : manifest.files)
      live.insert({file.name, packed_name(file.name)});
  }
  const Draft::Names dead = draft.sift(folder, shards, live);
  if (is_committed && dead.empty()) return;
  sync_folder(folder);  // or a loss of power could bring back the manifest that named them
  for (const std::string& name : dead) remove_shard(inside(folder, name), runtime);
  if (!is_committed && !is_url(folder))
    ::rmdir(folder.c_str());  // unless the user keeps something there
}

std::vector<std::uint64_t> steps_in(const fs::path& run, const Runtime& runtime, Steps which) {
  std::vector<std::uint64_t> steps;
  if (is_url(run)) {
    for (const auto& [step, names] : remote_steps(run, runtime)) {
      if (std::ranges::binary_search(names, manifest_name)) steps.push_back(step);
    }
    return steps;
  }
  const auto is_shard = [](const auto& name) {
    return state_shards.generation_of(name).has_value();
  };
  const auto has_lost_manifest = [&](const fs::path& folder) {
    // A save that has not finished, or not swept up, leaves its draft. The order of these counts.
    return std::ranges::any_of(names_if_any(folder), is_shard) &&
           !is_draft_begun(run, draft_subject) &&
           std::ranges::any_of(names_if_any(folder), is_shard);
  };
  if (!is_taken(run)) return steps;
  for (const std::string& name : names_in(run)) {
    const auto step = step_of(name);
    if (step && (is_taken(run / name / manifest_name) ||
                 (which == Steps::ever_committed && has_lost_manifest(run / name)))) {
      steps.push_back(*step);
    }
  }
  std::ranges::sort(steps);
  return steps;
}

void publish_step(const fs::path& run, const CheckpointOptions& options, std::uint64_t step,
                  const Metadata& metadata, const std::vector<Outgoing>& tensors,
                  const WriteContext& context) {
  make_folders(run);
  const auto draft = begin_draft(run, draft_subject, context);
  bool is_saved = false;
  const auto sweep = [&] {
    if (is_saved && options.keep) drop_old_steps(run, step, *options.keep, context.runtime);
    sweep_steps(run, *draft, context.runtime);
  };
  draft->between_sweeps(sweep, [&] {
    write_step(inside(run, step_name(step)), options.drives, *draft, metadata, tensors, context);
    is_saved = true;
  });
}

}  // namespace headrace
