#include "checkpoint/save_job.hpp"

#include <algorithm>

#include "checkpoint/save.hpp"
#include "checkpoint/save_queue.hpp"
#include "checkpoint/snapshot.hpp"
#include "codec/compressor.hpp"
#include "format/safetensors/new_header.hpp"
#include "util/cancel.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"
#include "util/threads.hpp"

namespace headrace::checkpoint {
namespace {

// Each background save has a thread.
constexpr std::size_t max_background_saves = 16;

// Adds the destination to the message, since the cause may name only a temporary file.
Error save_failure(const storage::Location& destination, const Error& cause) {
  return with_message(cause,
                      fmt::format("{}: the save failed: {}", destination.redacted(), cause.what()));
}

void check_can_save(const storage::Location& destination, const SaveOptions& options) {
  destination.check_writable();
  if (options.codec) codec::check_writable(*options.codec, destination.redacted());
}

// Makes the options' `progress` this thread's check for cancellation.
CancelScope save_progress_scope(const SaveOptions& options,
                                const engine::ReportBuilder& report_builder, std::uint64_t total) {
  if (!options.progress) return CancelScope(std::function<void()>());
  return CancelScope(
      [&options, &report_builder, total] { options.progress(report_builder.bytes(), total); });
}

// Records that this thread is saving to a destination. A check for cancellation can run a signal
// handler, which may save too, and would then wait for the lock that its own thread holds.
class ReentryGuard {
 public:
  explicit ReentryGuard(const storage::Location& destination) {
    destinations().push_back(destination.canonical());
  }
  ReentryGuard(const ReentryGuard&) = delete;
  ReentryGuard& operator=(const ReentryGuard&) = delete;
  ~ReentryGuard() { destinations().pop_back(); }

  static void check(const storage::Location& destination) {
    if (destinations().empty() || std::ranges::count(destinations(), destination.canonical()) == 0)
      return;
    fail(ErrorKind::argument,
         "{}: this thread is in the middle of a save to that path; in a signal's handler, set a "
         "flag or save elsewhere",
         destination.redacted());
  }

 private:
  static std::vector<storage::Location>& destinations() {
    thread_local std::vector<storage::Location> of_this_thread;
    return of_this_thread;
  }
};

// Waits for a GPU's default stream if that could still be writing pinned host tensors. Transfers
// from host memory do not wait for it by themselves.
void wait_for_pinned_tensors(const std::vector<SaveTensor>& tensors, Runtime& runtime) {
  const auto on_gpu = std::ranges::find_if_not(tensors, &DeviceId::is_host, &SaveTensor::device);
  if (on_gpu == tensors.end()) return;
  device::Device& gpu = runtime.pipeline(on_gpu->device).device();
  if (has_pinned(tensors, gpu)) gpu.capture({}, nullptr)->wait();
}

// Everything that the thread of a background save owns.
struct BackgroundSave {
  Report run(PendingSave& pending) {
    SaveQueue& queue = SaveQueue::get();
    const CancelScope scope(pending.cancel_source.token());
    WriteContext context{Runtime::of(engine), *report_builder, require, std::nullopt, codec};
    const auto on_read = [&] { queue.mark_sources_read(pending); };
    std::jthread watcher;
    if (snapshot->is_whole() && snapshot->stages().size() > 1) {
      // A thread of its own reports the snapshot's end, since the writer may wait for a lock.
      const auto watch = [&] {
        try {
          snapshot->wait();
          on_read();
        } catch (...) {  // NOLINT(bugprone-empty-catch): the writer meets the same error
        }
      };
      {
        const ForkDelay delay;  // as in start_thread
        watcher = std::jthread(watch);
      }
      context.stages = snapshot->stages();
      context.stages.front().wait();
    } else {
      snapshot->wait();
      if (snapshot->is_whole()) on_read();
      context.on_sources_read = on_read;
    }
    queue.wait_for_turn(pending);
    write(snapshot->tensors(), context);
    Report report = report_builder->report();
    report.device = devices;
    report.snapshot = snapshot->bytes();
    return report;
  }

  const Engine engine;
  const std::shared_ptr<engine::ReportBuilder> report_builder;
  const std::optional<Route> require;
  const std::optional<Codec> codec;
  const std::string devices;
  const SaveFunction write;
  std::optional<Snapshot> snapshot;
};

void run_in_background(std::unique_ptr<BackgroundSave> work,
                       const std::shared_ptr<PendingSave>& pending) {
  try {
    pending->report = work->run(*pending);
  } catch (const Error& error) {
    pending->error = save_failure(pending->destination, error);
  } catch (const std::exception& error) {
    pending->error = save_failure(pending->destination, {ErrorKind::storage, error.what()});
  }
  work.reset();  // the process may exit as soon as the save has ended
  SaveQueue::get().end(pending);
}

void start_save_thread(std::unique_ptr<BackgroundSave> work,
                       const std::shared_ptr<PendingSave>& pending) {
  try {
    start_thread("headrace-save", {}, [work = work.get(), pending] {
      run_in_background(std::unique_ptr<BackgroundSave>(work), pending);
    }).detach();
  } catch (...) {
    SaveQueue::get().end(pending);
    throw;
  }
  static_cast<void>(work.release());  // NOLINT(bugprone-unused-return-value): the thread owns it
}

// If the wait is cancelled, so is the save, since the caller may then free its tensors.
void wait_until_sources_read(PendingSave& pending) {
  try {
    SaveQueue::get().wait(pending.are_sources_read);
  } catch (...) {
    pending.is_error_seen = true;
    pending.cancel_source.cancel();
    const auto scope = CancelScope::uninterruptible();
    SaveQueue::get().wait(pending.is_done);
    throw;
  }
}

}  // namespace

Report run_save(const storage::Location& destination, const std::vector<SaveTensor>& tensors,
                const SaveOptions& options, std::optional<Stream> stream,
                const SaveFunction& write) {
  check_can_save(destination, options);
  engine::ReportBuilder report_builder;
  const Engine engine = engine::engine_or_shared(options.engine);
  const auto scope = save_progress_scope(options, report_builder, bytes_of(tensors));
  ReentryGuard::check(destination);
  SaveQueue::get().wait_for_earlier();
  SaveQueue::get().throw_unseen_error();
  try {
    const ReentryGuard guard(destination);
    if (stream == Stream()) wait_for_pinned_tensors(tensors, Runtime::of(engine));
    write(tensors, {Runtime::of(engine), report_builder, options.require, stream, options.codec});
  } catch (const Error& error) {
    throw save_failure(destination, error);
  }
  Report report = report_builder.report();
  report.device = devices_of(tensors);
  return report;
}

Report save_to_memory(const std::map<std::string, Tensor>& tensors,
                      const std::function<std::span<std::byte>(std::uint64_t)>& allocate,
                      const SaveOptions& options) {
  const std::vector<SaveTensor> described = save_tensors_of(tensors, options.stream);
  NewShard shard{.metadata = metadata_to_save(options), .allocate = allocate};
  for (const SaveTensor& tensor : described) shard.tensors.push_back(&tensor);
  engine::ReportBuilder report_builder;
  const Engine engine = engine::engine_or_shared(options.engine);
  const auto scope = save_progress_scope(options, report_builder, bytes_of(described));
  if (options.stream == nullptr) wait_for_pinned_tensors(described, Runtime::of(engine));
  write_shards({&shard, 1}, {Runtime::of(engine), report_builder, options.require, options.stream});
  Report report = report_builder.report();
  report.device = devices_of(described);
  return report;
}

Save start_save(const storage::Location& destination, std::vector<SaveTensor> tensors,
                const SaveOptions& options, SaveFunction write) {
  check_can_save(destination, options);
  const auto report_builder = std::make_shared<engine::ReportBuilder>();
  const std::uint64_t bytes = bytes_of(tensors);
  const auto scope = save_progress_scope(options, *report_builder, bytes);
  SaveQueue& queue = SaveQueue::get();
  ReentryGuard::check(destination);
  queue.wait_for_earlier(destination);
  queue.wait_for_oldest(max_background_saves - 1);
  queue.throw_unseen_error();

  const bool uses_gpu = !std::ranges::all_of(tensors, &DeviceId::is_host, &SaveTensor::device);
  std::unique_ptr<BackgroundSave> work(
      new BackgroundSave{engine::engine_or_shared(options.engine), report_builder, options.require,
                         options.codec, devices_of(tensors), std::move(write)});
  work->snapshot.emplace(Runtime::of(work->engine), std::move(tensors), options.stream,
                         options.codec, *report_builder);
  const bool is_whole = work->snapshot->is_whole();

  auto pending = std::make_shared<PendingSave>(destination);
  pending->bytes = bytes;
  pending->bytes_written = [report_builder] { return report_builder->bytes(); };
  queue.add(pending, uses_gpu);
  start_save_thread(std::move(work), pending);
  if (!is_whole) wait_until_sources_read(*pending);
  return PendingSave::handle_for(std::move(pending));
}

Metadata metadata_to_save(const SaveOptions& options) {
  Metadata metadata = options.metadata;
  format::safetensors::take_own_entries(metadata);
  format::safetensors::check_storable(metadata);
  return metadata;
}

}  // namespace headrace::checkpoint
