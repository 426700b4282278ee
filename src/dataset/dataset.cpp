#include "headrace/dataset.hpp"

#include <mutex>

#include "fail.hpp"
#include "pass.hpp"
#include "per_process.hpp"

namespace headrace {
namespace {

constexpr std::uint64_t state_version = 1;

// All that the order depends on, but for the epoch and the rank.
DatasetState terms_of(const Course& course) {
  const Order order = course.order(0);
  const DatasetOptions& options = course.options;
  return {{"version", state_version},
          {"records", course.catalog.records()},
          {"shards_checksum", course.catalog.fingerprint()},
          {"world_size", options.world_size},
          {"shuffle", options.shuffle ? 1 : 0},
          {"seed", options.shuffle ? options.seed : 0},
          {"block_records", order.block()},
          {"window_records", order.windows().window}};
}

std::uint64_t entry_of(const DatasetState& state, const std::string& key) {
  const auto found = state.find(key);
  if (found == state.end()) fail(ErrorKind::argument, "the dataset's state lacks '{}'", key);
  return found->second;
}

}  // namespace

struct Dataset::State {
  // A forked child has none of the threads, so it starts a pass of its own.
  struct Running {
    std::mutex mutex;  // also guards what follows in State; never held while a pass waits
    std::shared_ptr<Pass> pass;
  };

  State(const Source& shards, std::uint64_t batch, DatasetOptions options)
      : course(shards, batch, std::move(options)), terms(terms_of(course)) {}

  std::shared_ptr<Pass> pass_on(Stream stream);
  void stop();

  const Course course;
  const DatasetState terms;
  std::vector<TensorInfo> fields;

  std::uint64_t epoch = 0;
  std::uint64_t position = 0;  // while no pass runs
  bool resumes = false;
  bool fills_cache = false;
  DatasetReport latest;
  PerProcess<Running> running;  // last, so that a pass ends first
};

std::shared_ptr<Pass> Dataset::State::pass_on(Stream stream) {
  Running& now = running.get();
  std::unique_lock lock(now.mutex);
  if (now.pass) return now.pass;
  const auto [its_epoch, first, caches] = std::tuple(epoch, resumes ? position : 0, fills_cache);
  lock.unlock();
  auto pass = std::make_shared<Pass>(course, its_epoch, first, caches, stream);
  lock.lock();
  resumes = false;
  return now.pass = pass;
}

void Dataset::State::stop() {
  Running& now = running.get();
  std::unique_lock lock(now.mutex);
  auto pass = std::exchange(now.pass, nullptr);
  if (!pass) return;
  position = pass->position();
  lock.unlock();
  pass->stop();
  DatasetReport report = pass->report();
  pass.reset();  // freeing the allocator's memory may take a lock that others hold as they ask
  // Filling the page cache is slower than going past it. So it takes a whole epoch that storage
  // has held up, and room to spare.
  const bool would_gain = report.limit == "storage" &&
                          report.records + course.batch > course.order(0).size() &&
                          course.fits_page_cache();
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
  const Course& course = state_->course;
  const std::uint64_t size = course.order(0).size();
  return size / course.batch + (size % course.batch > 0 && !course.options.drop_last ? 1 : 0);
}

std::vector<Tensor> Dataset::next(Stream stream) {
  std::vector<Tensor> batch = state_->pass_on(stream)->next(stream);
  if (batch.empty()) stop();
  return batch;
}

void Dataset::stop() { state_->stop(); }

void Dataset::set_epoch(std::uint64_t epoch) {
  stop();
  const std::lock_guard lock(state_->running.get().mutex);
  state_->resumes = state_->resumes && epoch == state_->epoch;
  if (!state_->resumes) state_->position = 0;
  state_->epoch = epoch;
}

void Dataset::load_state_dict(const DatasetState& state) {
  if (const std::uint64_t version = entry_of(state, "version"); version != state_version) {
    fail(ErrorKind::format, "the dataset's state has version {}, which needs a later Headrace",
         version);
  }
  const std::uint64_t epoch = entry_of(state, "epoch");
  const std::uint64_t position = entry_of(state, "position");
  std::string differences;
  for (const auto& [key, own] : state_->terms) {
    if (const std::uint64_t saved = entry_of(state, key); saved != own)
      differences += fmt::format("{} was {} and is {}; ", key, saved, own);
  }
  if (!differences.empty()) {
    fail(ErrorKind::mismatch,
         "the state is of another order of records: {}give the same shards and arguments, or "
         "begin an epoch with set_epoch",
         differences);
  }
  if (position > state_->course.order(0).size())
    fail(ErrorKind::argument, "the state's position {} is past the end of an epoch", position);
  stop();
  const std::lock_guard lock(state_->running.get().mutex);
  state_->epoch = epoch;
  state_->position = position;
  state_->resumes = true;
}

DatasetState Dataset::state_dict() const {
  State::Running& now = state_->running.get();
  DatasetState state = state_->terms;
  const std::lock_guard lock(now.mutex);
  state["epoch"] = state_->epoch;
  state["position"] = now.pass ? now.pass->position() : state_->position;
  return state;
}

DatasetReport Dataset::report() const {
  State::Running& now = state_->running.get();
  const std::lock_guard lock(now.mutex);
  return now.pass ? now.pass->report() : state_->latest;
}

}  // namespace headrace
