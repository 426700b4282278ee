#include "launch.hpp"

#include <algorithm>

#include "compressor.hpp"
#include "durable.hpp"
#include "fail.hpp"
#include "new_header.hpp"
#include "save_queue.hpp"
#include "snapshot.hpp"
#include "threads.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// Each has a thread.
constexpr std::size_t most_pending = 16;

// A cause may name only a temporary file.
Error failure_of(const fs::path& subject, const Error& cause) {
  return {cause.kind(), fmt::format("{}: the save failed: {}", subject.string(), cause.what()),
          cause.system_error()};
}

void check_possible(const fs::path& subject, const SaveOptions& options) {
  check_writable(subject);
  if (options.codec) require_codec(*options.codec, subject.string());
}

// A poll can run a signal's handler, which may save too. That must not wait for the lock that its
// own thread holds.
class Publishing {
 public:
  explicit Publishing(const fs::path& subject) { of_thread().push_back(real_path(subject)); }
  Publishing(const Publishing&) = delete;
  Publishing& operator=(const Publishing&) = delete;
  ~Publishing() { of_thread().pop_back(); }

  static void refuse_nested(const fs::path& subject) {
    if (of_thread().empty() || std::ranges::count(of_thread(), real_path(subject)) == 0) return;
    fail(ErrorKind::argument,
         "{}: this thread is in the middle of a save to that path; in a signal's handler, set a "
         "flag or save elsewhere",
         subject.string());
  }

 private:
  static std::vector<fs::path>& of_thread() {
    thread_local std::vector<fs::path> subjects;
    return subjects;
  }
};

// Host memory does not follow a GPU's default stream by itself.
void order_pinned_tensors(const std::vector<Outgoing>& tensors, Runtime& runtime) {
  const auto on_gpu = std::ranges::find_if_not(tensors, &DeviceId::is_host, &Outgoing::device);
  if (on_gpu == tensors.end()) return;
  Device& gpu = runtime.pipeline(on_gpu->device).device();
  if (has_pinned(tensors, gpu)) gpu.capture({}, nullptr)->wait();
}

// What the thread of a save owns.
struct Background {
  Report run(PendingSave& pending) {
    SaveQueue& queue = SaveQueue::get();
    const Poll poll = [&] {
      if (pending.is_cancelled) throw Error(ErrorKind::storage, "it was cancelled", ECANCELED);
    };
    const PollScope scope(poll);
    const std::vector<Outgoing>& tensors = snapshot->wait();
    if (snapshot->is_whole()) queue.mark_staged(pending);
    queue.wait_for_turn(pending, poll);
    publish(tensors, {Runtime::of(engine), *tally, require, std::nullopt, poll,
                      [&] { queue.mark_staged(pending); }, codec});
    Report report = tally->report();
    report.device = devices;
    report.snapshot = snapshot->bytes();
    return report;
  }

  const Engine engine;
  const std::shared_ptr<Tally> tally;
  const std::optional<Route> require;
  const std::optional<Codec> codec;
  const std::string devices;
  const Publish publish;
  std::optional<Snapshot> snapshot;
};

void run_in_background(std::unique_ptr<Background> work,
                       const std::shared_ptr<PendingSave>& pending) {
  try {
    pending->report = work->run(*pending);
  } catch (const Error& error) {
    pending->error = failure_of(pending->subject, error);
  } catch (const std::exception& error) {
    pending->error = failure_of(pending->subject, {ErrorKind::storage, error.what()});
  }
  work.reset();  // the process may exit as soon as the save has ended
  SaveQueue::get().end(pending);
}

void start(std::unique_ptr<Background> work, const std::shared_ptr<PendingSave>& pending) {
  try {
    start_thread("headrace-save", {}, [work = work.get(), pending] {
      run_in_background(std::unique_ptr<Background>(work), pending);
    }).detach();
  } catch (...) {
    SaveQueue::get().end(pending);
    throw;
  }
  static_cast<void>(work.release());  // NOLINT(bugprone-unused-return-value): the thread owns it
}

void block_until_staged(PendingSave& pending, const Poll& poll) {
  try {
    SaveQueue::get().wait(pending.is_staged, poll);
  } catch (...) {
    pending.is_seen = true;
    pending.is_cancelled = true;
    SaveQueue::get().wait(pending.is_done, nullptr);
    throw;
  }
}

}  // namespace

Report publish_now(const fs::path& subject, const std::vector<Outgoing>& tensors,
                   const SaveOptions& options, std::optional<Stream> stream,
                   const Publish& publish) {
  check_possible(subject, options);
  Tally tally;
  const Engine engine = engine_or_shared(options.engine);
  const Poll poll = progress_poll(options, tally, bytes_of(tensors));
  const PollScope scope(poll);
  Publishing::refuse_nested(subject);
  SaveQueue::get().wait_for_earlier(std::nullopt, poll);
  SaveQueue::get().throw_unseen();
  try {
    const Publishing publishing(subject);
    if (stream == Stream()) order_pinned_tensors(tensors, Runtime::of(engine));
    publish(tensors,
            {Runtime::of(engine), tally, options.require, stream, poll, nullptr, options.codec});
  } catch (const Error& error) {
    throw failure_of(subject, error);
  }
  Report report = tally.report();
  report.device = devices_of(tensors);
  return report;
}

Save publish_later(const fs::path& subject, std::vector<Outgoing> tensors,
                   const SaveOptions& options, Publish publish) {
  check_possible(subject, options);
  const auto tally = std::make_shared<Tally>();
  const Poll poll = progress_poll(options, *tally, bytes_of(tensors));
  SaveQueue& queue = SaveQueue::get();
  Publishing::refuse_nested(subject);
  queue.wait_for_earlier(subject, poll);
  queue.wait_for_oldest(most_pending - 1, poll);
  queue.throw_unseen();

  const bool uses_gpu = !std::ranges::all_of(tensors, &DeviceId::is_host, &Outgoing::device);
  std::unique_ptr<Background> work(new Background{engine_or_shared(options.engine), tally,
                                                  options.require, options.codec,
                                                  devices_of(tensors), std::move(publish)});
  work->snapshot.emplace(Runtime::of(work->engine), std::move(tensors), options.stream, *tally,
                         [&] { return queue.wait_for_oldest(0, poll); });
  const bool is_whole = work->snapshot->is_whole();

  auto pending = std::make_shared<PendingSave>(subject);
  queue.add(pending, uses_gpu);
  start(std::move(work), pending);
  if (!is_whole) block_until_staged(*pending, poll);
  return PendingSave::handle_for(std::move(pending));
}

Metadata metadata_to_save(const SaveOptions& options) {
  Metadata metadata = options.metadata;
  take_own_entries(metadata);
  check_storable(metadata);
  return metadata;
}

Poll progress_poll(const SaveOptions& options, const Tally& tally, std::uint64_t total) {
  if (!options.progress) return nullptr;
  return [&options, &tally, total] { options.progress(tally.bytes(), total); };
}

}  // namespace headrace
