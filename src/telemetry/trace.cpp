#include "telemetry/trace.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

#include "node/json_text.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/fork.hpp"
#include "util/handles.hpp"

namespace headrace::telemetry {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view trailer = "\n]\n";
// Above every thread's id, so that a lane is not taken for a thread in a trace that is merged.
constexpr int first_lane = 1 << 23;

// Offsets of the bytes that serve as locks. Every process that has the trace open shares
// `open_lock`.
enum Lock : std::uint8_t { open_lock, write_lock };

// Returns false only if another process holds the lock. A mount without locks counts as success.
bool lock(int fd, Lock which, short type, int command = F_OFD_SETLKW) {
  const struct flock range{.l_type = type, .l_whence = SEEK_SET, .l_start = which, .l_len = 1};
  return TEMP_FAILURE_RETRY(::fcntl(fd, command, &range)) == 0 ||
         (errno != EAGAIN && errno != EACCES);
}

class WriteLock {
 public:
  explicit WriteLock(int fd) : fd_(fd) { lock(fd_, write_lock, F_WRLCK); }
  WriteLock(const WriteLock&) = delete;
  WriteLock& operator=(const WriteLock&) = delete;
  ~WriteLock() { lock(fd_, write_lock, F_UNLCK); }

 private:
  int fd_;
};

bool write_at(int fd, std::string_view text, off_t offset) {
  errno = ENOSPC;
  return ::pwrite(fd, text.data(), text.size(), offset) == std::ssize(text);
}

double in_microseconds(Clock::duration time) { return in_seconds(time) * 1e6; }

}  // namespace

Trace& Trace::at(const fs::path& path) {
  struct Traces {
    std::mutex mutex;
    std::map<fs::path, Trace> by_path;
  };
  auto& traces = one_per_process<Traces>();
  const std::lock_guard lock(traces.mutex);
  return traces.by_path.try_emplace(fs::absolute(path), path).first->second;
}

Trace::Trace(const fs::path& path)
    : path_(fs::absolute(path)), name_(path.string() + " (the option 'trace')") {
  open();
}

void Trace::open() {
  check_file_type(path_, R"({"name":"Headrace"})", "a trace");
  Descriptor file(::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!file) throw system_failure(name_, "open", errno);
  file.keep_from_children();
  file_ = Descriptor();
  file_ = std::move(file);
  tracks_.clear();
  const int fd = file_.get();
  const WriteLock locked(fd);
  if (lock(fd, open_lock, F_WRLCK, F_OFD_SETLK) || size() == 0) {
    const std::string start = fmt::format(
        "[\n"
        R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":"Headrace"}}}}{})",
        process_id(), trailer);
    if (::ftruncate(fd, 0) != 0 || !write_at(fd, start, 0)) {
      throw system_failure(name_, "write", errno);
    }
  }
  lock(fd, open_lock, F_RDLCK);
}

off_t Trace::size() const {
  struct stat status{};
  if (::fstat(file_.get(), &status) != 0) throw system_failure(name_, "examine", errno);
  return status.st_size;
}

std::string Trace::event(const std::string& track, const Span& span, const std::string& arguments) {
  std::string text;
  std::vector<Lane>& lanes = tracks_[track];
  auto lane = std::ranges::find_if(lanes, [&](auto& each) { return each.free_from < span.begin; });
  if (lane == lanes.end()) {
    // A viewer sorts lanes by id, so consecutive ids keep a track's lanes together.
    const int first = lanes.empty() ? first_lane * static_cast<int>(tracks_.size()) : lanes[0].id;
    lane = lanes.insert(lane, {first + static_cast<int>(lanes.size())});
    text = fmt::format(
        ",\n"
        R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":"{} {}"}}}})",
        process_id(), lane->id, track, lanes.size());
  }
  lane->free_from = span.end;
  return text + fmt::format(
                    ",\n"
                    R"({{"ph":"X","name":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},{}}})",
                    span.name, process_id(), lane->id,
                    in_microseconds(span.begin.time_since_epoch()),
                    in_microseconds(span.end - span.begin), arguments);
}

void Trace::add(const ChunkRecord& chunk, std::span<const Span> phases) {
  const std::string arguments = fmt::format(
      R"("cat":"headrace","args":{{"file":{},"route":"{}","bytes":{}}})",
      node::json_string(printable(chunk.file)), to_string(chunk.key.route), chunk.bytes);
  const std::string device = to_string(chunk.key.device);
  const std::lock_guard lock(mutex_);
  if (!still_names(path_, file_.get()) || size() == 0) open();
  std::string events = event("storage", chunk.storage, arguments);
  for (const Span& span : phases.empty() ? std::span(&chunk.device, 1) : phases) {
    events += event(device, span, arguments);
  }
  append(events);
}

void Trace::append(const std::string& events) {
  const int fd = file_.get();
  const WriteLock locked(fd);
  const off_t before = size();
  const off_t end = before - std::ssize(trailer);
  if (write_at(fd, events + std::string(trailer), end)) return;
  const int code = errno;
  if (::ftruncate(fd, before) == 0) write_at(fd, trailer, end);
  throw system_failure(name_, "write", code);
}

#ifdef NVTX_VERSION
namespace {

nvtxDomainHandle_t nvtx_domain() {
  return made_once([] { return nvtxDomainCreateA("Headrace"); });
}

}  // namespace

std::uint64_t start_nvtx_range(const char* name) {
  nvtxEventAttributes_t event{};
  event.version = NVTX_VERSION;
  event.size = sizeof event;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name;
  return nvtxDomainRangeStartEx(nvtx_domain(), &event);
}

void end_nvtx_range(std::uint64_t range) { nvtxDomainRangeEnd(nvtx_domain(), range); }
#else
std::uint64_t start_nvtx_range(const char* /*name*/) { return 0; }
void end_nvtx_range(std::uint64_t /*range*/) {}
#endif

}  // namespace headrace::telemetry
