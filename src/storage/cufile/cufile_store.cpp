#include "storage/cufile/cufile_store.hpp"

#include <fcntl.h>

#include "storage/local/file_io.hpp"
#include "util/error.hpp"
#include "util/reason.hpp"

namespace headrace::storage::cufile {
namespace {

namespace fs = std::filesystem;

class HeldRegistration final : public device::Pin {
 public:
  explicit HeldRegistration(CuFileEngine::Registered held) : held_(std::move(held)) {}

 private:
  CuFileEngine::Registered held_;
};

// A descriptor that is registered with cuFile.
class RegisteredFile {
 public:
  RegisteredFile(Session& session, int fd, const StoreTraits& file)
      : session_(session), handle_(session.register_file(fd, file.drive, file.name)) {}
  RegisteredFile(const RegisteredFile&) = delete;
  RegisteredFile& operator=(const RegisteredFile&) = delete;
  ~RegisteredFile() {
    if (process_ == process_id()) session_.library().calls().cuFileHandleDeregister(handle_);
  }
  void* get() const { return handle_; }

 private:
  Session& session_;
  void* const handle_;
  const pid_t process_ = process_id();
};

// A temporary file for a trial of writing. It keeps its name, since cuFile refuses O_TMPFILE.
class TrialFile {
 public:
  explicit TrialFile(const fs::path& folder)
      : path_(folder / ".headrace-trial-XXXXXX"),
        file_(mkostemp(path_.data(), O_DIRECT | O_CLOEXEC)) {
    if (file_) return;
    throw RouteUnavailable({"no_trial",
                            fmt::format("No file can be made in {} for a trial of DMA ({}).",
                                        folder.string(), errno_text(errno)),
                            ""});
  }
  TrialFile(const TrialFile&) = delete;
  TrialFile& operator=(const TrialFile&) = delete;
  ~TrialFile() { ::unlink(path_.c_str()); }
  int get() const { return file_.get(); }

 private:
  std::string path_;
  Descriptor file_;
};

class CuFileStore final : public DirectStore {
 public:
  CuFileStore(std::shared_ptr<CuFileEngine> engine, Store& file, fs::path folder,
              std::function<int()> descriptor)
      : engine_(std::move(engine)),
        session_(engine_->session()),
        file_(file),
        folder_(std::move(folder)),
        descriptor_(std::move(descriptor)) {}

  std::optional<Reason> prove(device::Device& device, Direction direction, bool required) override {
    const CuFileEngine::Trial trial = trial_of(device, direction);
    try {
      const std::lock_guard lock(mutex_);
      device.as_current([&] {
        if (!handle_) handle_.emplace(session_, descriptor_(), file_.traits());
        const bool known = engine_->has_passed(trial) && (!required || passed_.contains(trial));
        if (known || (session_.is_forced() && !required)) return;
        run_trial(device, direction);
        engine_->set_passed(trial, true);
        passed_.insert(trial);
      });
      return std::nullopt;
    } catch (const RouteUnavailable& refusal) {
      return refusal.reason();
    } catch (const std::bad_alloc&) {
      return Reason{"no_gpu_scratch", "The GPU has no room for a trial of DMA.", ""};
    }
  }

  void start(device::Device& device, const Access& access, Completion done) override {
    engine_->run([this, &device, access, done = std::move(done)] {
      std::exception_ptr error;
      Route route = Route::direct;
      try {
        if (const auto refusal = file_.dma_refusal(access.direction))
          throw RouteUnavailable(*refusal);
        device.as_current([&] { route = move(*handle_, access); });
        if (route == Route::compat) disable_after_compat(access.direction);
        if (route == Route::unconfirmed)
          engine_->set_passed(trial_of(device, access.direction), false);
      } catch (...) {
        error = std::current_exception();
      }
      done(std::move(error), route);
    });
  }

  std::unique_ptr<device::Pin> register_memory(device::Device& device,
                                               std::span<std::byte> memory) override {
    auto registered = engine_->register_memory(device, memory);
    return registered ? std::make_unique<HeldRegistration>(std::move(registered)) : nullptr;
  }

  bool is_registered(std::span<const std::byte> memory) override {
    return engine_->find(memory) != nullptr;
  }

 private:
  CuFileEngine::Trial trial_of(const device::Device& device, Direction direction) const {
    return {file_.traits().drive, direction, device.traits().id.ordinal()};
  }

  void run_trial(device::Device& device, Direction direction) {
    const std::span<std::byte> memory = engine_->trial_memory(device);
    Access access{direction, 0, memory, memory.size()};
    Route route = Route::unconfirmed;
    if (direction == Direction::write) {
      const TrialFile temporary(folder_);
      route = move(RegisteredFile(session_, temporary.get(), file_.traits()), access);
    } else {
      access.needed = std::min(access.needed, align_down(file_.current_size(), alignment()));
      if (access.needed == 0)
        throw RouteUnavailable({"no_trial", "The file has no whole block.", ""});
      access.bytes = memory.first(access.needed);
      route = move(*handle_, access);
    }
    if (route == Route::direct) return;
    // A short trial says little of the mount.
    if (route == Route::compat && access.needed == memory.size()) disable_after_compat(direction);
    throw RouteUnavailable(no_proof(route, file_.traits().name));
  }

  void disable_after_compat(Direction direction) {
    if (session_.is_forced()) return;
    session_.disable_mount(file_.traits().drive, direction,
                           no_proof(Route::compat, file_.traits().name));
  }

  Route move(const RegisteredFile& handle, Access access) {
    // cuFile finds a registration only by its exact base.
    const CuFileEngine::Registered registered = engine_->find(access.bytes);
    std::byte* base = registered ? registered->data() : access.bytes.data();
    std::optional<Route> route;
    for (;;) {
      const auto moved =
          session_.library().move(access.direction, handle.get(), base, access.bytes.size(),
                                  static_cast<off_t>(access.offset), access.bytes.data() - base);
      if (is_code(moved.result)) fail_with_code(access.direction, -moved.result);
      if (moved.result > 0) route = common_route(route, moved.route);
      if (!local::advance_access(access, moved.result, file_.traits(), true)) return *route;
    }
  }

  [[noreturn]] void fail_with_code(Direction direction, ssize_t code) {
    const Reason reason{
        "cufile_failed",
        fmt::format("cuFile cannot {} {} (error {}).", verb(direction), file_.traits().name, code),
        "See what 'gdscheck -p' says of this drive."};
    session_.disable_mount(file_.traits().drive, direction, reason);
    throw RouteUnavailable(reason);
  }

  std::uint64_t alignment() const { return file_.traits().alignment; }

  const std::shared_ptr<CuFileEngine> engine_;
  Session& session_;
  Store& file_;
  const fs::path folder_;
  const std::function<int()> descriptor_;
  std::mutex mutex_;  // for `prove`, which sets the next two before any `start`
  std::optional<RegisteredFile> handle_;
  std::set<CuFileEngine::Trial> passed_;
};

}  // namespace

std::unique_ptr<DirectStore> open_cufile_store(std::shared_ptr<CuFileEngine> engine, Store& file,
                                               fs::path folder, std::function<int()> descriptor) {
  return std::make_unique<CuFileStore>(std::move(engine), file, std::move(folder),
                                       std::move(descriptor));
}

}  // namespace headrace::storage::cufile
