#include "headrace/checkpoints.hpp"

#include <algorithm>
#include <ranges>

#include "durable.hpp"
#include "fail.hpp"
#include "launch.hpp"
#include "load_into.hpp"
#include "names.hpp"
#include "run_folder.hpp"
#include "save_queue.hpp"
#include "verify.hpp"

namespace headrace {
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
Report verify_step(const Model& model, LoadOptions options) {
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : model.tensors()) bytes += tensor.bytes();
  const bool fits = bytes < available_host_memory() / 2 / ranks_on_node();
  options.require = fits && !options.require ? std::optional(Route::cached) : std::nullopt;
  return verify_model(model, engine_or_shared(options.engine).runtime(), options);
}

Reason passed_over(std::uint64_t step, const Error& error) {
  return {"damaged_step", fmt::format("Step {} was passed over: {}.", step, error.what()), ""};
}

}  // namespace

Checkpoints::Checkpoints(const fs::path& folder, CheckpointOptions options)
    : folder_(anchored(folder)), options_(std::move(options)) {
  if (options_.keep == 0) fail(ErrorKind::argument, "keep must be at least 1");
  for (fs::path& drive : options_.drives) drive = anchored(drive);
}

Save Checkpoints::save(std::uint64_t step, const std::map<std::string, Tensor>& tensors,
                       const SaveOptions& options) const {
  return publish_later(
      folder_, outgoing_of(tensors, options.stream), options,
      std::bind_front(publish_step, folder_, options_, step, metadata_to_save(options)));
}

std::vector<std::uint64_t> Checkpoints::steps() const { return steps_in(folder_); }

fs::path Checkpoints::folder_of(std::uint64_t step) const { return folder_ / step_name(step); }

std::optional<Restored> Checkpoints::restore(const std::map<std::string, Tensor>& targets,
                                             std::optional<std::uint64_t> step,
                                             const LoadOptions& given) const {
  LoadOptions options = given;
  options.verify = Verify::always;
  SaveQueue::get().wait_for_earlier(folder_, [&] {
    if (options.progress) options.progress(0, 0);
  });
  std::vector<std::uint64_t> candidates = steps();
  if (step && !std::ranges::binary_search(candidates, *step)) {
    throw Error(ErrorKind::not_found, fmt::format("{}: has no step {}", folder_.string(), *step),
                ENOENT);
  }
  if (step) candidates = {*step};

  Tally tally;
  std::vector<Reason> damaged;
  std::exception_ptr newest_damage;
  for (const std::uint64_t candidate : std::views::reverse(candidates)) {
    std::optional<Model> model;
    std::uint64_t checked_bytes = 0;
    try {
      model.emplace(folder_of(candidate), engine_or_shared(options.engine).runtime(), options);
      checked_bytes = verify_step(*model, options).storage_bytes;
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      if (!newest_damage) newest_damage = std::current_exception();
      damaged.push_back(passed_over(candidate, error));
      continue;
    }
    Report report = fill_targets(targets, *model, tally, options, Leeway::unexpected);
    report.storage_bytes += checked_bytes;
    report.fallbacks.insert(report.fallbacks.end(), damaged.begin(), damaged.end());
    return Restored{candidate, folder_of(candidate), model->metadata().value_or(Metadata()),
                    std::move(report)};
  }
  if (newest_damage) std::rethrow_exception(newest_damage);
  return std::nullopt;
}

}  // namespace headrace
