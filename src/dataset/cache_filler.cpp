#include "dataset/cache_filler.hpp"

#include <algorithm>

#include "engine/transfer.hpp"
#include "node/system.hpp"

namespace headrace::dataset {
namespace {

// Filling starts once the consumer has waited a second for this many bytes of shards. That is a few
// percent of the time that filling takes, and spares a program that takes only some batches.
constexpr double bytes_per_waited_second = 100e9;
constexpr std::chrono::seconds fill_time{5};
constexpr std::uint64_t fill_step_bytes = 2048 * MiB;
constexpr std::size_t fill_step_files = 32;

bool may_fill(const DatasetConfig& config, const EpochPlan& plan) {
  const DatasetOptions& options = config.options;
  return options.shuffle && !options.shuffle_block_bytes && !options.require &&
         !config.catalog.is_remote() &&
         plan.order.config().block * config.catalog.record_bytes() <= 32 * KiB &&
         plan.world_size <= node::ranks_on_node() &&
         Runtime::of(config.engine).settings().page_cache != PageCacheMode::bypass;
}

}  // namespace

CacheFiller::CacheFiller(const DatasetConfig& config, const EpochPlan& plan,
                         engine::ReportBuilder& report_builder)
    : config_(config),
      report_builder_(report_builder),
      phase_(may_fill(config, plan) ? Phase::watching : Phase::ended) {}

void CacheFiller::add_wait(double seconds) {
  if (phase_ != Phase::watching) return;
  if (!since_) {
    since_ = Clock::now();
    return;
  }
  waited_ += seconds;
  if (2 * waited_ < in_seconds(Clock::now() - *since_) ||
      waited_ * bytes_per_waited_second < static_cast<double>(config_.catalog.file_bytes()))
    return;
  Report report = report_builder_.report();
  const bool is_cold = 4 * report.routes[Route::cached] < 3 * report.bytes;
  phase_ = is_cold && config_.fits_page_cache() ? Phase::filling : Phase::ended;
}

void CacheFiller::fill_some() {
  report_builder_.page_cache(
      {"fill_shuffled",
       "Cold bytes fill the page cache: whole shards are read far faster than single records.",
       ""});
  for (const auto end = Clock::now() + fill_time; is_filling() && Clock::now() < end;) fill_step();
}

void CacheFiller::fill_step() {
  std::vector<std::unique_ptr<storage::Store>> stores;
  engine::ReportBuilder own_report;
  engine::Transfer transfer(Runtime::of(config_.engine).pipeline(DeviceId()), own_report,
                            {.is_prefetch = true, .fills_cache = true});
  for (std::uint64_t left = fill_step_bytes;
       left > 0 && is_filling() && stores.size() < fill_step_files;) {
    storage::Store& store = *stores.emplace_back(config_.catalog.open_store(shard_));
    // A piece with no target is only read.
    const device::Piece piece{.origin = offset_,
                              .count = std::min(left, store.traits().size - offset_)};
    transfer.admit(store);
    transfer.add(store, {&piece, 1});
    left -= piece.count;
    offset_ = piece.end() % store.traits().size;
    if (offset_ == 0 && ++shard_ == config_.catalog.shards()) phase_ = Phase::ended;
  }
  transfer.wait();
  report_builder_.count(Route::cached, 0, own_report.report().storage_bytes);
}

}  // namespace headrace::dataset
