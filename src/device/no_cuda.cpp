#include "device/bounce_buffer.hpp"
#include "device/gpu.hpp"
#include "headrace/version.hpp"
#include "util/error.hpp"

namespace headrace::device {
namespace {

[[noreturn]] void fail_no_cuda() {
  fail(ErrorKind::device,
       "no GPU can be used: this build of Headrace has no CUDA; load to the device \"cpu\", or "
       "build it again with nvcc on the PATH");
}

}  // namespace

}  // namespace headrace::device

namespace headrace {

bool built_with_cuda() { return false; }
int gpu_count() { return 0; }

}  // namespace headrace

namespace headrace::device {

DeviceId device_of_address(const void* /*address*/) { return {}; }
void with_device(DeviceId /*device*/, const std::function<void()>& call) { call(); }
bool stream_is_idle(void* /*stream*/) { fail_no_cuda(); }
// NOLINTNEXTLINE(performance-unnecessary-value-param)
void after_stream(void* /*stream*/, std::function<void()> /*ready*/) { fail_no_cuda(); }
std::shared_ptr<BounceBuffer> lease_bounce_buffer(void* /*stream*/) { fail_no_cuda(); }
int current_gpu_ordinal() { fail_no_cuda(); }
std::string pci_address_of_gpu(int /*ordinal*/) { fail_no_cuda(); }
std::unique_ptr<Device> open_gpu(int /*ordinal*/, std::uint64_t /*slot_size*/) { fail_no_cuda(); }

}  // namespace headrace::device
