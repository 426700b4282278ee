#include "copier.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "durable.hpp"
#include "fail.hpp"
#include "file_set.hpp"
#include "folder.hpp"
#include "manifest.hpp"
#include "objects.hpp"
#include "run_steps.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Errands = std::vector<FileErrand>;

constexpr int most_plans = 5;

struct StepErrands {
  StepFolder step;  ///< In the source.
  Errands errands;
};

// The errands of a plan, by what is committed together.
struct Groups {
  std::vector<StepErrands> steps;  ///< The step that was committed last comes first.
  Errands others;
};

Groups group_by_step(const CopyPlan& plan, const Runtime& runtime) {
  Groups groups;
  std::map<fs::path, Errands> by_folder;
  for (const FileErrand& errand : plan.errands) {
    const std::string name = file_name_of(errand.from);
    const fs::path folder = parent_of(errand.from);
    const bool is_of_step =
        plan.root && step_of(file_name_of(folder)) &&
        (name == manifest_name || step_shard_of(name) || marked_generation(name));
    (is_of_step ? by_folder[folder] : groups.others).push_back(errand);
  }
  for (auto& [folder, errands] : by_folder) {
    std::vector<std::string> names;
    for (const FileErrand& errand : errands) names.push_back(file_name_of(errand.from));
    StepFolder step = describe_step(folder, std::move(names), runtime);
    if (step.state == StepState::uncommitted) continue;
    step.number = *step_of(file_name_of(folder));
    std::erase_if(errands, [](const auto& errand) {
      return is_uncommitted_marker(file_name_of(errand.from));
    });
    groups.steps.push_back({std::move(step), std::move(errands)});
  }
  std::ranges::sort(groups.steps, std::greater(), [](const StepErrands& each) {
    return std::pair(each.step.commit_order, each.step.number);
  });
  return groups;
}

// Whether a save has put shards beside a listing of these errands, which that listing may name.
bool has_new_shards(std::span<const FileErrand> errands, const Runtime& runtime) {
  std::set<fs::path> folders;
  std::set<fs::path> planned;
  for (const FileErrand& errand : errands) {
    const std::string name = file_name_of(errand.from);
    if (is_listing_name(name)) folders.insert(parent_of(errand.from));
    planned.insert(inside(parent_of(errand.from), plain_name(name)));
  }
  return std::ranges::any_of(folders, [&](const fs::path& folder) {
    return std::ranges::any_of(names_if_any(folder, runtime), [&](const std::string& name) {
      return has_generation(name) && !planned.contains(inside(folder, plain_name(name)));
    });
  });
}

}  // namespace

Copier::Copier(const detail::Progress& progress, Convert convert)
    : context{runtime, tally, {}, {}, [this, &progress] { progress(moved() - before_, size_); }},
      convert_(std::move(convert)) {}

void Copier::run(const std::function<CopyPlan()>& make_plan) {
  std::set<fs::path> copied_steps;
  for (int plans = 1;; ++plans) {
    CopyPlan plan = make_plan();
    const Groups groups = group_by_step(plan, runtime);
    std::optional<Error> failure;
    const auto try_commit = [&](const Errands& errands) {
      try {
        commit(errands, plan);
        return true;
      } catch (const Error& error) {
        const bool is_outdated =
            error.kind() == ErrorKind::not_found || error.system_error() == ESTALE;
        if (!is_outdated || !plan.root) throw;
        failure = error;
        return false;
      }
    };
    bool is_complete = true;
    for (const auto& [step, errands] : groups.steps) {
      if (copied_steps.contains(step.folder)) continue;
      if (try_commit(errands)) {
        copied_steps.insert(step.folder);
      } else if (copied_steps.empty() || is_taken(inside(step.folder, manifest_name), runtime)) {
        is_complete = false;  // otherwise the run has dropped an old step, as it may
      }
    }
    if (is_complete && try_commit(groups.others)) return;
    if (failure && plans == most_plans) throw Error(*failure);
  }
}

void Copier::commit(std::span<const FileErrand> errands, CopyPlan& plan) {
  // A save into the source removes the shards that it supersedes. An open file outlives that.
  std::vector<std::unique_ptr<Store>> sources(errands.size());
  const auto open = [&](std::size_t i) {
    sources[i] = plan.opened ? std::move(plan.opened) : open_listed_file(errands[i].from, runtime);
  };
  for_each_file(!errands.empty() && is_url(errands[0].from), errands.size(), [&](std::size_t i) {
    const std::string name = file_name_of(errands[i].from);
    if (is_listing_name(name) || has_generation(name)) open(i);
  });
  if (plan.is_listed && has_new_shards(errands, runtime)) {
    throw Error(ErrorKind::storage,
                fmt::format("{}: is being saved to; copy it when the save has ended",
                            shown(parent_of(errands[0].from))),
                ESTALE);
  }
  FileSet files(plan.root, context);
  for (std::size_t i = 0; i < errands.size(); ++i) {
    files.add(errands[i], [&, i](Store& out) {
      if (!sources[i]) open(i);
      if (convert_) return convert_(errands[i], std::move(sources[i]), out);
      copy_bytes(*std::exchange(sources[i], nullptr), out);
    });
  }
  files.commit();
  files_ += errands.size();
}

void Copier::copy_bytes(Store& source, Store& out) {
  start_progress(source.traits().size);
  relay.run(source, &out, context.poll);
}

void Copier::start_progress(std::uint64_t size) {
  before_ = moved();
  size_ = size;
}

detail::Copied Copier::result() const {
  detail::Copied copied{relay.report(), files_};
  Report other = tally.report();
  if (other.bytes > 0) std::swap(copied.report, other);
  add_new(copied.report.fallbacks, other.fallbacks);
  return copied;
}

}  // namespace headrace
