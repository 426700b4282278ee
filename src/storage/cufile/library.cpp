#include "storage/cufile/library.hpp"

#include <dlfcn.h>
#include <fcntl.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "node/library_search.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"
#include "util/handles.hpp"
#include "util/reason.hpp"

namespace headrace::storage::cufile {
namespace {

namespace fs = std::filesystem;

constexpr const char* drop_in_mark = "headrace_drop_in";

// Restores descriptors 0 to 2, since opening a half-installed driver has been seen to close 0.
class StandardStreamsGuard {
 public:
  StandardStreamsGuard() {
    for (std::size_t fd = 0; fd < copies_.size(); ++fd) {
      copies_.at(fd) = Descriptor(fcntl(static_cast<int>(fd), F_DUPFD_CLOEXEC, copies_.size()));
    }
  }
  StandardStreamsGuard(const StandardStreamsGuard&) = delete;
  StandardStreamsGuard& operator=(const StandardStreamsGuard&) = delete;
  ~StandardStreamsGuard() {
    for (std::size_t fd = 0; fd < copies_.size(); ++fd) {
      if (copies_.at(fd)) dup2(copies_.at(fd).get(), static_cast<int>(fd));
    }
  }

 private:
  std::array<Descriptor, 3> copies_;
};

}  // namespace

Library::Library(void* loaded)
    : calls_([loaded](const char* name) { return dlsym(loaded, name); }) {}

Library* Library::load(const fs::path& path, std::string& failures) {
  static constinit std::atomic<pid_t> loader = 0;
  auto& by_handle = made_once([] { return std::map<void*, Library*>(); });
  // The library's calls to its own functions must not bind to the drop-in, or to the other
  // libcufile that PyTorch has loaded.
  const int binding = dlsym(RTLD_DEFAULT, "cuFileRead") != nullptr ? RTLD_DEEPBIND : 0;
  void* loaded = dlopen(fs::absolute(path).c_str(), RTLD_LAZY | RTLD_LOCAL | binding);
  if (loaded == nullptr) {
    failures += fmt::format(" ({})", dlerror());
    return nullptr;
  }
  if (dlsym(loaded, drop_in_mark) != nullptr || dlsym(loaded, "cuFileRead") == nullptr) {
    dlclose(loaded);
    return nullptr;
  }
  const ProcessLock lock(loader);
  Library*& library = by_handle[loaded];
  if (library == nullptr) library = new Library(loaded);
  return library;
}

Library& Library::find(const fs::path& path) {
  constexpr std::array<std::string_view, 1> names{"libcufile.so.0"};
  constexpr std::array<std::string_view, 2> folders{"cu13/lib", "cufile/lib"};
  const auto candidates =
      path.empty() ? node::library_candidates(names, folders) : std::vector{path};
  std::string failures;
  // PyTorch loads its own libcufile first, which may be too old to have counters.
  Library* first = nullptr;
  for (const fs::path& candidate : candidates) {
    Library* library = load(candidate, failures);
    if (library != nullptr && library->calls_.cuFileGetStatsL3 != nullptr) return *library;
    if (first == nullptr) first = library;
  }
  if (first != nullptr) return *first;
  throw RouteUnavailable(
      {"no_cufile_library", fmt::format("NVIDIA's libcufile cannot be loaded{}.", failures),
       "Run 'pip install nvidia-cufile', or give its path in HEADRACE_CUFILE_LIBRARY."});
}

void Library::open_driver(const Config& config) {
  std::call_once(opened_, [&] {
    // By default cuFile leaves cufile.log in the working folder. The function that sets the log's
    // path crashes version 1.17.1, so the variable is used.
    constexpr const char* log_variable = "CUFILE_LOGFILE_PATH";
    const bool silence = !config.text("logging.file") && !config.text("logging.dir");
    if (silence) setenv(log_variable, "/dev/null", 1);
    const StandardStreamsGuard kept;
    open_status_ = calls_.cuFileDriverOpen();
    if (silence) unsetenv(log_variable);
  });
  if (open_status_.code == ok || open_status_.code == driver_already_open) return;
  throw RouteUnavailable(
      {"cufile_failed", fmt::format("cuFile's driver does not open (error {}).", open_status_.code),
       "See what 'gdscheck -p' says."});
}

Library::Moved Library::move(Direction direction, void* handle, void* base, std::size_t size,
                             off_t offset, off_t skip) {
  Moved moved;
  moved.route = verifier_.watch(direction, [&] {
    const auto call = direction == Direction::read ? calls_.cuFileRead : calls_.cuFileWrite;
    errno = 0;
    moved.result = call(handle, base, size, offset, skip);
    if (moved.result == -1) moved.result = errno == 0 ? -EIO : -errno;
    return static_cast<std::uint64_t>(std::max<ssize_t>(moved.result, 0));
  });
  return moved;
}

}  // namespace headrace::storage::cufile
