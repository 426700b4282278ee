#include "backends.hpp"

#include "fail.hpp"
#include "file_store.hpp"
#include "gpu.hpp"
#include "headrace/engine.hpp"
#include "headrace/version.hpp"
#include "host_device.hpp"
#include "remote_space.hpp"
#include "text.hpp"

namespace headrace {

Backends node_backends(const Settings& settings) {
  const OpenFile open_file = [queue = std::make_shared<SharedIoQueue>(settings),
                              cufile = std::make_shared<CuFileEngine>(settings)](
                                 const std::filesystem::path& path, Opening opening) {
    return open_file_store(path, opening, queue, cufile);
  };
  return {
      open_file,
      [slot = slot_size(settings)](DeviceId device) {
        return device.is_host() ? open_host_device() : open_gpu(device.ordinal(), slot);
      },
      [] { return cpu_allowance(); },
      make_remote_space(settings, open_file),
  };
}

Engine::Engine(const Options& options) {
  const Settings settings = resolve(options);
  runtime_ = std::make_shared<Runtime>(settings, node_backends(settings));
}

Engine Engine::shared() {
  // Never destroyed: CUDA may be gone by the time that static destructors run.
  static const Engine* const engine = new Engine();
  return *engine;
}

std::string_view version() { return HEADRACE_VERSION; }

DeviceId DeviceId::current_gpu() { return cuda(current_gpu_ordinal()); }

DeviceId DeviceId::of(const void* address) { return device_of_address(address); }

DeviceId DeviceId::parse(std::string_view name) {
  constexpr std::string_view prefix = "cuda:";
  if (name == "cpu") return {};
  if (name == "cuda") return current_gpu();
  if (name.starts_with(prefix)) {
    if (const auto ordinal = parse_number<int>(name.substr(prefix.size()))) return cuda(*ordinal);
  }
  fail(ErrorKind::argument, "unknown device {}; use cpu, cuda or cuda:N", quote(name));
}

}  // namespace headrace
