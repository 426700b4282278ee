#include "headrace/dataset.hpp"

#include <mutex>

#include "pass.hpp"
#include "per_process.hpp"

namespace headrace {

struct Dataset::State {
  // A forked child has none of the threads, so it starts a pass of its own.
  struct Running {
    std::mutex mutex;  // also guards what follows in State; never held while a pass waits
    std::shared_ptr<Pass> pass;
  };

  State(const Source& shards, std::uint64_t batch, DatasetOptions options)
      : course(shards, batch, std::move(options)), cursor(course) {}

  std::shared_ptr<Pass> pass_on(Stream stream);
  void stop();

  // Runs `use` on the cursor, which first learns how far a running pass has come.
  auto with_cursor(auto use) {
    Running& now = running.get();
    const std::lock_guard lock(now.mutex);
    if (now.pass) cursor.reach(now.pass->position());
    return use(cursor);
  }

  const Course course;
  std::vector<TensorInfo> fields;

  Cursor cursor;
  bool fills_cache = false;
  DatasetReport latest;
  PerProcess<Running> running;  // last, so that a pass ends first
};

std::shared_ptr<Pass> Dataset::State::pass_on(Stream stream) {
  Running& now = running.get();
  std::unique_lock lock(now.mutex);
  if (now.pass) return now.pass;
  const PassPlan plan = cursor.plan_pass();
  const bool caches = fills_cache;
  lock.unlock();
  auto pass = std::make_shared<Pass>(course, plan, caches, stream);
  lock.lock();
  cursor.reach(plan.first);
  return now.pass = pass;
}

void Dataset::State::stop() {
  Running& now = running.get();
  std::unique_lock lock(now.mutex);
  auto pass = std::exchange(now.pass, nullptr);
  if (!pass) return;
  cursor.reach(pass->position());
  lock.unlock();
  pass->stop();
  DatasetReport report = pass->report();
  const bool took_all = pass->took_whole_part();
  pass.reset();  // freeing the allocator's memory may take a lock that others hold as they ask
  // Filling the page cache is slower than going past it. So it takes a whole epoch that storage
  // has held up, and room to spare.
  const bool would_gain = report.limit == "storage" && took_all && course.fits_page_cache();
  lock.lock();
  fills_cache = fills_cache || would_gain;
  latest = std::move(report);
}

Dataset::Dataset(const Source& shards, std::uint64_t batch_size, DatasetOptions options)
    : state_(std::make_unique<State>(shards, batch_size, std::move(options))) {
  const Course& course = state_->course;
  for (const Field& field : course.catalog.fields()) state_->fields.push_back(field.delivered);
  if (course.options.allocator) course.options.allocator->admit(state_->fields);
  Tally nothing;
  nothing.used(course.device, 0);
  course.catalog.describe(nothing);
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
  std::vector<Tensor> batch = state_->pass_on(stream)->next(stream);
  if (batch.empty()) {
    stop();
    state_->with_cursor(std::mem_fn(&Cursor::finish_epoch));
  }
  return batch;
}

void Dataset::stop() { state_->stop(); }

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

void Dataset::load_state_dict(const DatasetState& state) {
  // A state that is refused leaves the pass running.
  Cursor loaded = state_->with_cursor([](const Cursor& cursor) { return cursor; });
  loaded.load(state);
  stop();
  state_->with_cursor([&](Cursor& cursor) { cursor = loaded; });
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
