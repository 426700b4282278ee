#include "checkpoint/origin.hpp"

#include <map>
#include <mutex>

#include "format/manifest.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"

namespace headrace::checkpoint {
namespace {

struct Origins {
  std::mutex mutex;
  std::map<storage::Location, std::string> by_folder;
};

Origins& origins() { return one_per_process<Origins>(); }

std::string recorded_origin(const StepFolder& step, storage::Backend& storage) try {
  return read_manifest(step.folder, storage).metadata[origin_key];
} catch (const Error& error) {
  if (!is_damage(error)) throw;
  return "";
}

}  // namespace

std::string origin_of(const Run& run) {
  const std::lock_guard lock(origins().mutex);
  const auto found = origins().by_folder.find(run.folder);
  return run.mirror && found != origins().by_folder.end() ? found->second : "";
}

void set_origin(const Run& run, std::string origin) {
  if (!run.mirror) return;
  const std::lock_guard lock(origins().mutex);
  origins().by_folder[run.folder] = std::move(origin);
}

void check_same_origin(const StepFolder& step, std::span<const StepFolder> mirrored,
                       storage::Backend& storage) {
  if (step.state != StepState::committed) return;
  const StepFolder* last = nullptr;
  for (const StepFolder& each : mirrored) {
    if (each.state == StepState::committed) last = &each;
  }
  if (last == nullptr || last->number < step.number || last->position() >= step.position()) return;
  const std::string own = recorded_origin(step, storage);
  const std::string other = recorded_origin(*last, storage);
  if (own.empty() || other.empty() || own == other) return;
  fail(ErrorKind::storage,
       "{}: comes from a fresh start that did not see {}, as when the mirror was not mounted; "
       "remove the steps of the one that you do not want",
       step.folder.redacted(), last->folder.redacted());
}

}  // namespace headrace::checkpoint
