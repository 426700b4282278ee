#include "trace.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "fail.hpp"
#include "headrace/detail/files.hpp"
#include "json_text.hpp"
#include "per_process.hpp"
#include "same_file.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view ending = "\n]\n";
// Above every thread's id, so that a lane is not taken for a thread in a trace that is merged.
constexpr int first_lane = 1 << 23;

// Bytes of the file that stand for locks.
enum Lock : std::uint8_t { open_lock, write_lock };

// True also where the mount has no locks.
bool lock(int fd, Lock which, short type, int command = F_OFD_SETLKW) {
  const struct flock range{.l_type = type, .l_whence = SEEK_SET, .l_start = which, .l_len = 1};
  return TEMP_FAILURE_RETRY(::fcntl(fd, command, &range)) == 0 ||
         (errno != EAGAIN && errno != EACCES);
}

class Writing {
 public:
  explicit Writing(int fd) : fd_(fd) { lock(fd_, write_lock, F_WRLCK); }
  Writing(const Writing&) = delete;
  Writing& operator=(const Writing&) = delete;
  ~Writing() { lock(fd_, write_lock, F_UNLCK); }

 private:
  int fd_;
};

bool write_at(int fd, std::string_view text, off_t offset) {
  errno = ENOSPC;
  return ::pwrite(fd, text.data(), text.size(), offset) == std::ssize(text);
}

double microseconds(Clock::duration time) { return in_seconds(time) * 1e6; }

}  // namespace

Trace& Trace::at(const fs::path& path) {
  struct Traces {
    std::mutex mutex;
    std::map<fs::path, Trace> by_path;
  };
  static auto& all = *new PerProcess<Traces>;
  Traces& traces = all.get();
  const std::lock_guard lock(traces.mutex);
  return traces.by_path.try_emplace(fs::absolute(path), path).first->second;
}

Trace::Trace(const fs::path& path)
    : path_(fs::absolute(path)), name_(path.string() + " (the option 'trace')") {
  open();
}

void Trace::open() {
  detail::check_own_kind(path_, R"({"name":"Headrace"})", "a trace");
  Descriptor file(::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!file) throw system_failure(name_, "open", errno);
  file.keep_from_children();
  file_ = Descriptor();
  file_ = std::move(file);
  tracks_.clear();
  const int fd = file_.get();
  const Writing writing(fd);
  if (lock(fd, open_lock, F_WRLCK, F_OFD_SETLK) || size() == 0) {
    const std::string start = fmt::format(
        "[\n"
        R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":"Headrace"}}}}{})",
        process_id(), ending);
    if (::ftruncate(fd, 0) != 0 || !write_at(fd, start, 0)) {
      throw system_failure(name_, "write", errno);
    }
  }
  lock(fd, open_lock, F_RDLCK);
}

off_t Trace::size() const {
  struct stat facts{};
  if (::fstat(file_.get(), &facts) != 0) throw system_failure(name_, "examine", errno);
  return facts.st_size;
}

std::string Trace::event(const std::string& track, const Span& span, const std::string& arguments) {
  std::string text;
  std::vector<Lane>& lanes = tracks_[track];
  auto lane = std::ranges::find_if(lanes, [&](auto& each) { return each.free_from < span.begin; });
  if (lane == lanes.end()) {
    // A viewer sorts by id, which so keeps a track's lanes together.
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
                    span.name, process_id(), lane->id, microseconds(span.begin.time_since_epoch()),
                    microseconds(span.end - span.begin), arguments);
}

void Trace::add(const Passage& passage, std::span<const Span> phases) {
  const std::string arguments = fmt::format(
      R"("cat":"headrace","args":{{"file":{},"route":"{}","bytes":{}}})",
      json_string(printable(passage.file)), to_string(passage.way.route), passage.bytes);
  const std::string device = to_string(passage.way.device);
  const std::lock_guard lock(mutex_);
  if (!still_names(path_, file_.get()) || size() == 0) open();
  std::string events = event("storage", passage.storage, arguments);
  for (const Span& span : phases.empty() ? std::span(&passage.device, 1) : phases) {
    events += event(device, span, arguments);
  }
  append(events);
}

void Trace::append(const std::string& events) {
  const int fd = file_.get();
  const Writing writing(fd);
  const off_t before = size();
  const off_t end = before - std::ssize(ending);
  if (write_at(fd, events + std::string(ending), end)) return;
  const int code = errno;
  if (::ftruncate(fd, before) == 0) write_at(fd, ending, end);
  throw system_failure(name_, "write", code);
}

}  // namespace headrace
