#include "headrace/dataset.hpp"

#include <mutex>

#include "dataset/epoch.hpp"
#include "util/fork.hpp"

namespace headrace {

using dataset::Cursor;
using dataset::Epoch;

struct Dataset::State {
  // The running pass. It is per process, because a forked child has none of its threads.
  struct Running {
    std::mutex mutex;  // also guards State's mutable members; not held while a pass waits
    std::shared_ptr<Epoch> pass;
  };

  State(const Source& shards, std::uint64_t batch, DatasetOptions options)
      : config(shards, batch, std::move(options)), cursor(config) {}

  std::shared_ptr<Epoch> current_pass(Stream stream);

  // Calls `use(cursor)`, after updating the cursor with the position of a running pass.
  auto with_cursor(auto use) {
    Running& now = running.get();
    const std::lock_guard lock(now.mutex);
    if (now.pass) cursor.reach(now.pass->position());
    return use(cursor);
  }

  const dataset::DatasetConfig config;
  std::vector<TensorInfo> fields;

  Cursor cursor;
  bool fills_cache = false;
  DatasetReport latest;
  PerProcess<Running> running;  // last, so that a pass is destroyed first
};

std::shared_ptr<Epoch> Dataset::State::current_pass(Stream stream) {
  Running& now = running.get();
  std::unique_lock lock(now.mutex);
  if (now.pass) return now.pass;
  const dataset::EpochPlan plan = cursor.plan_epoch();
  const bool caches = fills_cache;
  lock.unlock();
  auto pass = std::make_shared<Epoch>(config, plan, caches, stream);
  lock.lock();
  cursor.reach(plan.first);
  return now.pass = pass;
}

Dataset::Dataset(const Source& shards, std::uint64_t batch_size, DatasetOptions options)
    : state_(std::make_unique<State>(shards, batch_size, std::move(options))) {
  const dataset::DatasetConfig& config = state_->config;
  for (const dataset::Field& field : config.catalog.fields())
    state_->fields.push_back(field.delivered);
  if (config.options.allocator) config.options.allocator->admit(state_->fields);
  if (config.options.documents) {
    if (state_->fields[0].name.empty()) state_->fields[0].name = "tokens";
    state_->fields.push_back({"cu_seqlens", DType::i32, {}});
    state_->fields.push_back({"max_seqlen", DType::i64, {}});
  }
  engine::ReportBuilder nothing;
  nothing.add_device(config.device, 0);
  config.catalog.describe(nothing);
  state_->latest = {nothing.report()};
  state_->latest.limit = "compute";
}

Dataset::Dataset(Dataset&&) noexcept = default;
Dataset& Dataset::operator=(Dataset&&) noexcept = default;
Dataset::~Dataset() = default;

const std::vector<TensorInfo>& Dataset::fields() const { return state_->fields; }

std::uint64_t Dataset::batches() const {
  return state_->with_cursor(std::mem_fn(&Cursor::batches));
}

std::vector<Tensor> Dataset::next(Stream stream) {
  for (;;) {
    std::vector<Tensor> batch = state_->current_pass(stream)->next(stream);
    if (!batch.empty()) return batch;
    stop();
    if (!state_->with_cursor(std::mem_fn(&Cursor::start_next_span))) return {};
  }
}

void Dataset::stop() {
  State::Running& now = state_->running.get();
  std::unique_lock lock(now.mutex);
  auto pass = std::exchange(now.pass, nullptr);
  if (!pass) return;
  state_->cursor.reach(pass->position());
  lock.unlock();
  pass->stop();
  DatasetReport report = pass->report();
  const bool took_all = pass->delivered_whole_share();
  // Free the ring outside the lock: the allocator may take a lock (such as Python's) that another
  // thread holds while it waits for this one.
  pass.reset();
  // Filling the page cache is slower than bypassing it. So later passes fill it only if a whole
  // epoch was limited by storage, and the dataset fits easily.
  const bool would_gain = report.limit == "storage" && took_all && state_->config.fits_page_cache();
  lock.lock();
  state_->fills_cache = state_->fills_cache || would_gain;
  state_->latest = std::move(report);
}

void Dataset::rewind() {
  stop();
  state_->with_cursor(std::mem_fn(&Cursor::rewind));
}

void Dataset::set_epoch(std::uint64_t epoch) {
  stop();
  state_->with_cursor([&](Cursor& cursor) { cursor.set_epoch(epoch); });
}

void Dataset::set_group(std::uint64_t rank, std::uint64_t world_size) {
  stop();
  state_->with_cursor([&](Cursor& cursor) { cursor.set_group({rank, world_size}); });
}

void Dataset::set_worker(std::uint64_t worker, std::uint64_t workers) {
  stop();
  state_->with_cursor([&](Cursor& cursor) { cursor.set_worker({worker, workers}); });
}

void Dataset::follow_workers(const DatasetState& start, const std::vector<DatasetState>& workers,
                             std::uint64_t next) {
  stop();
  state_->with_cursor([&](Cursor& cursor) { cursor.follow_workers(start, workers, next); });
}

void Dataset::load_state_dict(const DatasetState& state) {
  // A state that is refused leaves the pass running.
  Cursor loaded = state_->with_cursor([](const Cursor& cursor) { return cursor; });
  loaded.load(state);
  stop();
  state_->with_cursor([&](Cursor& cursor) { cursor = loaded; });
}

void Dataset::check_state_dict(const DatasetState& state) const {
  state_->with_cursor([&](Cursor copy) { copy.load(state); });
}

DatasetState Dataset::state_dict() const {
  return state_->with_cursor(std::mem_fn(&Cursor::state));
}

DatasetReport Dataset::report() const {
  State::Running& now = state_->running.get();
  const std::lock_guard lock(now.mutex);
  return now.pass ? now.pass->report() : state_->latest;
}

}  // namespace headrace
