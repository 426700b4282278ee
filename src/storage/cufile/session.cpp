#include "storage/cufile/session.hpp"

#include "storage/cufile/checks.hpp"
#include "util/error.hpp"

namespace headrace::storage::cufile {

std::optional<Reason> Session::examine_node() {
  if (!settings_.direct) return Reason{"direct_disabled", "The option 'direct' is false.", ""};
  try {
    config_.emplace(root_);
    if (!is_forced()) {
      if (auto reason = check_node(read_node_state(*config_, root_))) return reason;
    }
    library_ = &Library::find(settings_.cufile_library);
    return std::nullopt;
  } catch (const RouteUnavailable& refusal) {
    return refusal.reason();
  } catch (const Error& error) {
    return bad_config(error.what());
  }
}

const SharedReason& Session::node_refusal() {
  std::call_once(examined_, [&] { node_refusal_ = share(examine_node()); });
  return node_refusal_;
}

SharedReason Session::refusal(std::uint64_t drive, Direction direction) {
  if (node_refusal()) return node_refusal_;
  const std::lock_guard lock(mutex_);
  const auto [mount, is_new] = mounts_.try_emplace({drive, direction});
  if (is_new && !is_forced()) mount->second = share(check_mount(drive, root_));
  return mount->second;
}

void Session::disable_mount(std::uint64_t drive, Direction direction, const Reason& reason) {
  const std::lock_guard lock(mutex_);
  mounts_[{drive, direction}] = share(reason);
}

void* Session::register_file(int fd, std::uint64_t drive, const std::string& name) {
  int code = ok;
  try {
    open_driver();
    Description file;
    file.handle.fd = fd;
    void* handle = nullptr;
    code = library_->calls().cuFileHandleRegister(&handle, &file).code;
    if (code == ok) return handle;
    const bool as_without_udev = code == handle_not_registered || code == internal_error;
    throw RouteUnavailable(
        {"cufile_refused_file", fmt::format("cuFile refuses {} (error {}).", name, code),
         as_without_udev ? "It needs udev's data on the drive: give a container /run/udev."
                         : "See what 'gdscheck -p' says of this drive."});
  } catch (const RouteUnavailable& refusal) {
    if (code == invalid_open_flag || code == handle_already_registered) throw;
    disable_mount(drive, Direction::read, refusal.reason());
    disable_mount(drive, Direction::write, refusal.reason());
    throw;
  }
}

}  // namespace headrace::storage::cufile
