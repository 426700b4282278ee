#include "device/cuda/context.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>

#include "device/gpu.hpp"
#include "headrace/version.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::device::cuda {
namespace {

// The runtime can set a thread's GPU but not unset it, and setting GPU 0 again would create a
// context there. So the driver saves and restores the context.
struct Driver {
  int (*get_context)(void**) = nullptr;
  int (*set_context)(void*) = nullptr;
  int (*describe_address)(unsigned count, const int* keys, void** values, const void*) = nullptr;
};

const Driver& driver() {
  static const Driver calls = [] {
    Driver found;
    if (void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL)) {
      found.get_context = reinterpret_cast<int (*)(void**)>(dlsym(library, "cuCtxGetCurrent"));
      found.set_context = reinterpret_cast<int (*)(void*)>(dlsym(library, "cuCtxSetCurrent"));
      found.describe_address = reinterpret_cast<decltype(found.describe_address)>(
          dlsym(library, "cuPointerGetAttributes"));
    }
    return found;
  }();
  return calls;
}

std::atomic<pid_t> cuda_process = 0;

bool forked_after_cuda() { return cuda_process != 0 && cuda_process != getpid(); }

cudaError_t count_gpus(int& count) {
  if (forked_after_cuda()) return cudaErrorInitializationError;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) cuda_process = getpid();
  return status;
}

template <class Handle>
void free_on(int ordinal, cudaError_t (*free)(Handle), Handle handle) {
  if (forked_after_cuda()) return;
  const OnGpu on_gpu(ordinal);
  free(handle);
}

int current_ordinal() {
  int ordinal = 0;
  check_cuda(cudaGetDevice(&ordinal), "find the current GPU");
  return ordinal;
}

CudaEvent make_event_with(unsigned flags) {
  const CudaDeleter deleter{current_ordinal()};
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, flags), "create an event");
  return {event, deleter};
}

}  // namespace

void check_cuda(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(status == cudaErrorMemoryAllocation ? ErrorKind::out_of_memory : ErrorKind::device,
       "CUDA could not {}: {}", action, cudaGetErrorString(status));
}

void require_gpu(int ordinal) {
  int count = 0;
  const cudaError_t status = count_gpus(count);
  if (status == cudaErrorInitializationError) {
    fail(ErrorKind::device,
         "no GPU can be used: CUDA does not start, as in any process that was forked after its "
         "parent used CUDA; start it with 'spawn', or load to the device \"cpu\"");
  }
  if (status != cudaSuccess) {
    fail(
        ErrorKind::device, "no GPU can be used: {}; load to the device \"cpu\" instead",
        driver().get_context == nullptr ? "there is no NVIDIA driver" : cudaGetErrorString(status));
  }
  if (ordinal >= count) {
    fail(ErrorKind::device, "there is no GPU cuda:{}: this process sees {}", ordinal, count);
  }
}

}  // namespace headrace::device::cuda

namespace headrace {

bool built_with_cuda() { return true; }

int gpu_count() {
  int count = 0;
  return device::cuda::count_gpus(count) == cudaSuccess ? count : 0;
}

}  // namespace headrace

namespace headrace::device {

int current_gpu_ordinal() {
  cuda::require_gpu(0);
  return cuda::current_ordinal();
}

std::string pci_address_of_gpu(int ordinal) {
  cuda::require_gpu(ordinal);
  std::array<char, 32> address{};
  if (cudaDeviceGetPCIBusId(address.data(), address.size(), ordinal) == cudaSuccess) {
    return lower_case(address.data());
  }
  cudaGetLastError();
  return "unknown";
}

DeviceId device_of_address(const void* address) {
  constexpr std::array keys{2, 9};  // the type of memory, and the ordinal
  constexpr unsigned device_memory = 2;
  unsigned type = 0;
  int ordinal = 0;
  std::array<void*, 2> values{&type, &ordinal};
  const auto describe = cuda::driver().describe_address;
  const bool known = describe != nullptr && describe(2, keys.data(), values.data(), address) == 0;
  return known && type == device_memory ? DeviceId::cuda(ordinal) : DeviceId();
}

void with_device(DeviceId device, const std::function<void()>& call) {
  if (device.is_host()) return call();
  const cuda::OnGpu on_gpu(device.ordinal());
  call();
}

bool stream_is_idle(void* stream) {
  const cudaError_t status = cudaStreamQuery(static_cast<cudaStream_t>(stream));
  if (status != cudaErrorNotReady) cuda::check_cuda(status, "examine the stream");
  return status == cudaSuccess;
}

void after_stream(void* stream, std::function<void()> ready) {
  using Ready = std::function<void()>;
  auto held = std::make_unique<Ready>(std::move(ready));
  // Unlike cudaLaunchHostFunc, this calls back after a fault on the GPU too.
  const auto call = [](cudaStream_t, cudaError_t, void* data) {
    (*std::unique_ptr<Ready>(static_cast<Ready*>(data)))();
  };
  cuda::check_cuda(cudaStreamAddCallback(static_cast<cudaStream_t>(stream), call, held.get(), 0),
                   "wait for the stream");
  static_cast<void>(held.release());  // NOLINT(bugprone-unused-return-value): the callback owns it
}

}  // namespace headrace::device

namespace headrace::device::cuda {

OnGpu::OnGpu(int ordinal) {
  driver().get_context(&before_);
  cudaSetDevice(ordinal);
  cudaThreadExchangeStreamCaptureMode(&capture_mode_);
}

OnGpu::~OnGpu() {
  cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  driver().set_context(before_);
}

Region allocate_on_gpu(int ordinal, std::uint64_t bytes) {
  const OnGpu on_gpu(ordinal);
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes == 0 ? 1 : bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw std::bad_alloc();
  }
  check_cuda(status, "allocate memory");
  std::shared_ptr<void> owner(
      memory, [ordinal](void* allocated) { free_on(ordinal, cudaFree, allocated); });
  return {static_cast<std::byte*>(memory), bytes, DeviceId::cuda(ordinal), std::move(owner)};
}

void CudaDeleter::operator()(cudaStream_t stream) const {
  free_on(ordinal, cudaStreamDestroy, stream);
}

void CudaDeleter::operator()(cudaEvent_t event) const { free_on(ordinal, cudaEventDestroy, event); }

void CudaDeleter::operator()(std::uint32_t* words) const {
  free_on<void*>(ordinal, cudaFreeHost, words);
}

void CudaDeleter::operator()(std::byte* registered) const {
  free_on<void*>(ordinal, cudaHostUnregister, registered);
}

CudaStream make_stream() {
  const CudaDeleter deleter{current_ordinal()};
  int lowest = 0;
  int highest = 0;
  cudaStream_t stream = nullptr;
  check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "start on the GPU");
  check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
             "create a stream");
  return {stream, deleter};
}

CudaEvent make_event() { return make_event_with(cudaEventBlockingSync | cudaEventDisableTiming); }

CudaEvent make_timed_event() { return make_event_with(cudaEventDefault); }

PinnedWords make_pinned_words(std::size_t count) {
  const CudaDeleter deleter{current_ordinal()};
  void* words = nullptr;
  check_cuda(cudaHostAlloc(&words, count * sizeof(std::uint32_t), cudaHostAllocMapped),
             "pin host memory");
  return {static_cast<std::uint32_t*>(words), deleter};
}

}  // namespace headrace::device::cuda
