#include "tools/bench/scratch_model.hpp"

#include <algorithm>

#include "headrace/save.hpp"
#include "util/arithmetic.hpp"
#include "util/cancel.hpp"
#include "util/clock.hpp"
#include "util/error.hpp"
#include "util/files.hpp"

namespace headrace::tools::bench {
namespace {

// Below this size, the cost of a tensor hardly depends on its size.
constexpr std::uint64_t min_tensor_size = 16 * KiB;
constexpr std::uint64_t max_tensors = 50'000;

std::uint64_t tensor_size_for(const std::optional<ModelSize>& model, std::uint64_t max) {
  if (!model || model->tensors == 0) return max;
  return std::clamp(align_up(model->bytes / model->tensors, 4 * KiB), min_tensor_size, max);
}

std::string name_of(std::uint64_t tensor) { return fmt::format("{:08}", tensor); }

JobResult job_result(const char* job, const Report& report) {
  return {job, static_cast<double>(report.bytes) / report.seconds, report.routes};
}

// The median of up to `max` runs, made within about `seconds`.
template <class Timed>
Report median_run(std::size_t max, double seconds, Timed timed) {
  const auto end = Clock::now() + from_seconds(seconds);
  std::vector<Report> runs;
  do {
    check_cancelled();
    runs.push_back(timed());
  } while (runs.size() < max && Clock::now() < end);
  std::ranges::sort(runs, {}, &Report::seconds);
  return runs[(runs.size() - 1) / 2];
}

}  // namespace

ScratchModel::ScratchModel(const SurveyOptions& options, Region random_bytes, std::uint64_t space,
                           double seconds)
    : path_(options.folder / "scratch"),
      random_bytes_(std::move(random_bytes)),
      model_(options.model),
      tensor_size_(tensor_size_for(model_, std::min(random_bytes_.size / 2, space / 8))),
      seconds_(seconds) {}

std::uint64_t ScratchModel::tensors_in(std::uint64_t bytes) const {
  return std::max<std::uint64_t>(1, bytes / tensor_size_);
}

Report ScratchModel::save_tensors(std::uint64_t count) const {
  std::map<std::string, Tensor> tensors;
  for (std::uint64_t i = 0; i < count; ++i) {
    // Vary the start so that no two blocks of the file are equal, which defeats deduplication.
    const std::uint64_t start = i * (tensor_size_ + 256) % (random_bytes_.size - tensor_size_);
    tensors[name_of(i)] = {DType::u8, {tensor_size_}, random_bytes_.subrange(start, tensor_size_)};
  }
  std::filesystem::remove(path_);
  return headrace::save(tensors, path_, {.engine = Engine()});
}

Report ScratchModel::load_tensors(std::uint64_t count, const Engine& engine) const {
  return load(path_, {.device = random_bytes_.device,
                      .filter = [end = name_of(count)](const auto& name) { return name < end; },
                      .verify = model_ && model_->has_checksums ? Verify::always : Verify::never,
                      .engine = engine})
      .report;
}

std::optional<double> ScratchModel::predict(const JobResult& job) const {
  if (!model_) return std::nullopt;
  return predict_seconds(job, times_, std::max(model_->bytes, model_->tensors * min_tensor_size));
}

double ScratchModel::pilot_rate(std::uint64_t bytes) const {
  return job_result("save", save_tensors(tensors_in(bytes))).rate;
}

JobResult ScratchModel::save(std::uint64_t bytes) {
  const std::uint64_t all = std::min(max_tensors, tensors_in(bytes));
  timed_tensors_ = model_ ? std::min(all, tensors_in(model_->bytes + tensor_size_ / 2)) : all;
  const Report report = median_run(3, seconds_, [&] { return save_tensors(timed_tensors_); });
  if (timed_tensors_ < all) save_tensors(all);
  return job_result("save", report);
}

JobResult ScratchModel::load_cold() const {
  const auto timed = [&] {
    drop_from_page_cache(path_);
    return load_tensors(timed_tensors_, Engine());
  };
  return job_result("cold_load", median_run(3, seconds_, timed));
}

// The time per byte comes from loads of two sizes on a running engine. What a new engine takes
// beyond that is the fixed time, which is the same for any model.
JobResult ScratchModel::load_warm() {
  const auto timed = [&](std::uint64_t count, const std::optional<Engine>& engine) {
    return median_run(7, seconds_ / 3,
                      [&] { return load_tensors(count, engine ? *engine : Engine()); });
  };
  const Engine started;
  load_tensors(timed_tensors_, started);
  const Report later = timed(timed_tensors_, started);
  const std::uint64_t some = timed_tensors_ / 4;
  const double rest = later.seconds - (some == 0 ? 0 : timed(some, started).seconds);
  const double share = 1 - static_cast<double>(some) / static_cast<double>(timed_tensors_);
  times_.bytes = timed_tensors_ * tensor_size_;
  times_.warm_seconds = std::clamp(rest / share, 0.8 * later.seconds, later.seconds);
  times_.fixed_seconds =
      std::max(0.0, timed(timed_tensors_, std::nullopt).seconds - times_.warm_seconds);
  return job_result("warm_load", later);
}

}  // namespace headrace::tools::bench
