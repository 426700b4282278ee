// Finding the step to restore.
#include <algorithm>
#include <ranges>

#include "fail.hpp"
#include "folder.hpp"
#include "headrace/detail/saving.hpp"
#include "load_into.hpp"
#include "names.hpp"
#include "run_folder.hpp"
#include "save_queue.hpp"
#include "verify.hpp"

namespace headrace::detail {
namespace {

namespace fs = std::filesystem;

// A newer version, or a lack of descriptors or of permission, is no reason to lose a step's work.
bool is_damage(const Error& error) {
  const int code = error.system_error();
  switch (error.kind()) {
    case ErrorKind::checksum:
    case ErrorKind::not_found:
      return true;
    case ErrorKind::format:
    case ErrorKind::storage:
      return code == 0 || code == EIO || code == EBADMSG || code == EUCLEAN;
    default:
      return false;
  }
}

// The tensors are read again at once, so this goes through the page cache where they fit there.
Report verify_step(const Model& model, Runtime& runtime, LoadOptions options) {
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : model.tensors()) bytes += tensor.bytes();
  const bool fits = bytes < available_host_memory() / 2 / ranks_on_node();
  options.require = fits && !options.require && !is_url(model.name()) ? std::optional(Route::cached)
                                                                      : std::nullopt;
  return verify_model(model, runtime, options);
}

std::vector<std::uint64_t> candidates_in(const fs::path& run, std::optional<std::uint64_t> step,
                                         const Runtime& runtime) {
  std::vector<std::uint64_t> steps = steps_in(run, runtime, Steps::ever_committed);
  if (!step) return steps;
  if (std::ranges::binary_search(steps, *step)) return {*step};
  throw Error(ErrorKind::not_found, fmt::format("{}: has no step {}", run.string(), *step), ENOENT);
}

}  // namespace

std::vector<std::uint64_t> OpenStep::candidates(const Checkpoints& run) {
  return candidates_in(run.folder_, std::nullopt, Runtime::of(Engine::shared()));
}

struct OpenStep::State {
  State(std::uint64_t its_step, const fs::path& run, const LoadOptions& options)
      : step(its_step),
        folder(inside(run, step_name(step))),
        engine(engine_or_shared(options.engine)),
        model(inside(folder, manifest_name), Runtime::of(engine), options) {
    const Report verified = verify_step(model, Runtime::of(engine), options);
    check = {.storage_bytes = verified.storage_bytes,
             .seconds = verified.seconds,
             .cpu_seconds = verified.cpu_seconds,
             .verified = true};
  }

  const std::uint64_t step;
  const fs::path folder;
  const Engine engine;
  const Model model;
  Report check;
};

std::optional<OpenStep> OpenStep::find(const Checkpoints& run, std::optional<std::uint64_t> step,
                                       LoadOptions options) {
  options.verify = Verify::always;
  const Poll poll = [&] {
    if (options.progress) options.progress(0, 0);
  };
  const PollScope scope(poll);
  SaveQueue::get().wait_for_earlier(run.folder_, poll);
  const Engine engine = engine_or_shared(options.engine);
  const Runtime& runtime = Runtime::of(engine);
  const auto candidates = candidates_in(run.folder_, step, runtime);
  std::vector<Reason> damaged;
  std::exception_ptr newest_damage;
  for (const std::uint64_t candidate : std::views::reverse(candidates)) {
    const auto files = names_if_any(run.folder_of(candidate), runtime);
    try {
      const auto state = std::make_shared<State>(candidate, run.folder_, options);
      state->check.fallbacks = std::move(damaged);
      return OpenStep(state);
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      // Another process may have replaced the step, or dropped it, just now.
      if (error.kind() == ErrorKind::not_found &&
          (names_if_any(run.folder_of(candidate), runtime) != files ||
           candidates_in(run.folder_, step, runtime) != candidates)) {
        return find(run, step, options);
      }
      if (!newest_damage) newest_damage = std::current_exception();
      damaged.push_back({"damaged_step",
                         fmt::format("Step {} was passed over: {}.", candidate, error.what()), ""});
    }
  }
  if (newest_damage) std::rethrow_exception(newest_damage);
  return std::nullopt;
}

Restored OpenStep::checked() const {
  return {state_->step, state_->folder, state_->model.metadata().value_or(Metadata()),
          state_->check};
}

const std::vector<TensorInfo>& OpenStep::tensors() const { return state_->model.tensors(); }

Report OpenStep::fill(const std::map<std::string, Tensor>& targets,
                      const LoadOptions& options) const {
  Tally tally;
  return fill_targets(targets, state_->model, tally, options, Leeway::unexpected);
}

}  // namespace headrace::detail
