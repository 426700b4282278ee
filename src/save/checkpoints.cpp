#include "headrace/checkpoints.hpp"

#include "durable.hpp"
#include "fail.hpp"
#include "headrace/detail/saving.hpp"
#include "launch.hpp"
#include "names.hpp"
#include "run_folder.hpp"

namespace headrace {

namespace fs = std::filesystem;

Checkpoints::Checkpoints(const fs::path& folder, CheckpointOptions options)
    : folder_(anchored(folder)), options_(std::move(options)) {
  if (options_.keep == 0) fail(ErrorKind::argument, "keep must be at least 1");
  for (fs::path& drive : options_.drives) {
    drive = anchored(drive);
    if (is_url(drive) || is_url(folder_))
      fail(ErrorKind::argument, "drives are local folders, and serve only a run in a local folder");
  }
}

Save Checkpoints::save(std::uint64_t step, const std::map<std::string, Tensor>& tensors,
                       const SaveOptions& options) const {
  return publish_later(
      folder_, outgoing_of(tensors, options.stream), options,
      std::bind_front(publish_step, folder_, options_, step, metadata_to_save(options)));
}

std::vector<std::uint64_t> Checkpoints::steps(const std::optional<Engine>& engine) const {
  return steps_in(folder_, Runtime::of(engine_or_shared(engine)));
}

fs::path Checkpoints::folder_of(std::uint64_t step) const {
  return inside(folder_, step_name(step));
}

std::optional<Restored> Checkpoints::restore(const std::map<std::string, Tensor>& targets,
                                             std::optional<std::uint64_t> step,
                                             const LoadOptions& options) const {
  const auto found = detail::OpenStep::find(*this, step, options);
  if (!found) return std::nullopt;
  std::vector<std::pair<std::string, DType>> dtypes;
  dtypes.reserve(targets.size());
  for (const auto& [name, target] : targets) dtypes.emplace_back(name, target.dtype);
  found->check_ranges(dtypes, options);
  Restored restored = found->checked();
  const Report check = std::exchange(restored.report, found->fill(targets, options));
  Report& report = restored.report;
  report.storage_bytes += check.storage_bytes;
  report.seconds += check.seconds;
  report.cpu_seconds += check.cpu_seconds;
  report.fallbacks.insert(report.fallbacks.end(), check.fallbacks.begin(), check.fallbacks.end());
  return restored;
}

}  // namespace headrace
