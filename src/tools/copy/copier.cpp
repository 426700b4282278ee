#include "tools/copy/copier.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/run_steps.hpp"
#include "format/format.hpp"
#include "format/manifest.hpp"
#include "model/folder.hpp"
#include "storage/second_read.hpp"
#include "tools/copy/file_set.hpp"
#include "util/error.hpp"

namespace headrace::tools::copy {
namespace {

using FileCopies = std::vector<FileCopy>;

// How many plans a copy tries while saves into its source keep outdating them.
constexpr int max_plans = 5;

struct StepCopies {
  checkpoint::StepFolder step;  ///< The step as it is in the source.
  FileCopies copies;
};

// The files of a plan, grouped by what is committed together.
struct CommitGroups {
  std::vector<StepCopies> steps;  ///< The step that was committed last comes first.
  FileCopies others;
};

CommitGroups group_by_step(const CopyPlan& plan, storage::Backend& storage) {
  CommitGroups groups;
  std::map<storage::Location, FileCopies> by_folder;
  for (const FileCopy& copy : plan.copies) {
    const std::string name = copy.from.name();
    const storage::Location folder = copy.from.parent();
    const bool is_of_step = plan.root && format::step_of(folder.name()) &&
                            (name == format::manifest_name || format::step_shard_of(name) ||
                             format::marked_generation(name));
    (is_of_step ? by_folder[folder] : groups.others).push_back(copy);
  }
  for (auto& [folder, copies] : by_folder) {
    std::vector<std::string> names;
    for (const FileCopy& copy : copies) names.push_back(copy.from.name());
    checkpoint::StepFolder step = checkpoint::describe_step(folder, std::move(names), storage);
    if (step.state == checkpoint::StepState::uncommitted) continue;
    step.number = *format::step_of(folder.name());
    std::erase_if(copies,
                  [](const auto& copy) { return format::is_uncommitted_marker(copy.from.name()); });
    groups.steps.push_back({std::move(step), std::move(copies)});
  }
  std::ranges::sort(groups.steps, std::greater(), [](const StepCopies& each) {
    return std::pair(each.step.commit_order, each.step.number);
  });
  return groups;
}

// Whether a source folder with an index or a manifest has gained shards since it was listed. That
// index or manifest may now name them.
bool has_new_shards(std::span<const FileCopy> copies, storage::Backend& storage) {
  std::set<storage::Location> folders;
  std::set<storage::Location> planned;
  for (const FileCopy& copy : copies) {
    const std::string name = copy.from.name();
    if (model::is_listing_name(name)) folders.insert(copy.from.parent());
    planned.insert(copy.from.parent() / format::plain_name(name));
  }
  return std::ranges::any_of(folders, [&](const storage::Location& folder) {
    return std::ranges::any_of(storage.names_if_any(folder), [&](const std::string& name) {
      return model::has_generation(name) && !planned.contains(folder / format::plain_name(name));
    });
  });
}

// The numbers of the files that make up sharded models, and so must be of one revision.
std::vector<std::size_t> parts_of_models(std::span<const FileCopy> copies) {
  std::set<storage::Location> with_listing;
  for (const FileCopy& copy : copies) {
    if (model::is_listing_name(copy.from.name())) with_listing.insert(copy.from.parent());
  }
  std::vector<std::size_t> parts;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const std::string name = copies[i].from.name();
    const bool holds_weights = copies[i].is_shard || format::is_model_file_name(name) ||
                               name.ends_with(".bin") || name.ends_with(".distcp");
    if (model::is_listing_name(name) || model::has_generation(name) ||
        (holds_weights && (with_listing.contains(copies[i].from.parent()) ||
                           format::NumberedName::parse(format::plain_name(name)))))
      parts.push_back(i);
  }
  return parts;
}

bool shows_outdated_plan(const Error& error) {
  return error.kind() == ErrorKind::not_found || error.cause() == ErrorCause::changed;
}

}  // namespace

Copier::Copier(const CopyProgress& progress, Convert convert)
    : convert_(std::move(convert)),
      scope_([this, &progress] { progress(moved() - moved_before_file_, file_size_); }) {}

void Copier::run(const std::function<CopyPlan()>& plan_files) {
  storage::Backend& storage = runtime.storage();
  std::set<storage::Location> copied_steps;
  for (int plans = 1;; ++plans) {
    CopyPlan plan = plan_files();
    const CommitGroups groups = group_by_step(plan, storage);
    std::optional<Error> failure;
    const auto try_commit = [&](const FileCopies& copies) {
      try {
        commit(copies, plan);
        return true;
      } catch (const Error& error) {
        if (!shows_outdated_plan(error) || !plan.root) throw;
        failure = error;
        return false;
      }
    };
    bool is_complete = true;
    for (const auto& [step, copies] : groups.steps) {
      if (copied_steps.contains(step.folder)) continue;
      if (try_commit(copies)) {
        copied_steps.insert(step.folder);
      } else if (copied_steps.empty() || storage.exists(step.folder / format::manifest_name)) {
        is_complete = false;  // otherwise the run has dropped an old step, as it may
      }
    }
    if (is_complete && try_commit(groups.others)) return;
    if (failure && plans == max_plans) throw Error(*failure);
  }
}

void Copier::commit(std::span<const FileCopy> copies, CopyPlan& plan) {
  if (copies.empty()) return;
  storage::Backend& storage = runtime.storage();
  // A save into the source replaces or removes shards, but an open file keeps to its version.
  std::vector<std::unique_ptr<storage::Store>> sources(copies.size());
  const auto open = [&](std::size_t i) {
    sources[i] =
        plan.opened ? std::move(plan.opened) : model::open_listed_file(copies[i].from, storage);
  };
  const std::vector<std::size_t> parts = parts_of_models(copies);
  const auto second_read = std::make_shared<storage::SecondRead>();
  model::for_each_file_at(copies[0].from, parts.size(), [&](std::size_t i) {
    open(parts[i]);
    sources[parts[i]]->share_version(second_read);
  });
  if (plan.is_listed && has_new_shards(copies, storage)) {
    throw Error(ErrorKind::storage,
                fmt::format("{}: is being saved to; copy it when the save has ended",
                            copies[0].from.parent().redacted()),
                ErrorCause::changed);
  }
  FileSet files(plan.root, context);
  for (std::size_t i = 0; i < copies.size(); ++i) {
    files.add(copies[i], [&, i](storage::Store& out) {
      if (!sources[i]) open(i);
      if (convert_) return convert_(copies[i], std::move(sources[i]), out);
      copy_bytes(*std::exchange(sources[i], nullptr), out);
    });
  }
  files.commit();
  files_ += copies.size();
}

void Copier::copy_bytes(storage::Store& source, storage::Store& out) {
  start_progress(source.traits().size);
  store_copier.run(source, &out);
  source.check_unchanged();  // an empty file has had no read to check it
}

void Copier::start_progress(std::uint64_t size) {
  moved_before_file_ = moved();
  file_size_ = size;
}

CopyResult Copier::result() const {
  CopyResult copied{store_copier.report(), files_};
  Report other = report_builder.report();
  if (other.bytes > 0) std::swap(copied.report, other);
  copied.report.merge(other, Report::Merge::same_bytes);
  return copied;
}

CopyResult copy_files(const storage::Location& source, const storage::Location& destination,
                      const CopyProgress& progress) {
  Copier copier(progress);
  copier.run([&] { return plan_copy(source, destination, copier.runtime.storage()); });
  return copier.result();
}

}  // namespace headrace::tools::copy
