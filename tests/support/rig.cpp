#include "rig.hpp"

#ifdef HEADRACE_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

#include <cstring>

#include "device/gpu.hpp"
#include "device/host/host_device.hpp"
#include "storage/backend.hpp"

namespace headrace::test {
namespace {

constexpr int scribble = 0xee;

#ifdef HEADRACE_HAS_CUDA
void copy_by_gpu(void* to, const void* from, std::size_t size) {
  ASSERT_EQ(cudaMemcpy(to, from, size, cudaMemcpyDefault), cudaSuccess);
  ASSERT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
}

Stream scribble_by_gpu(const Region& region, std::function<void()>& delay) {
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  EXPECT_EQ(cudaLaunchHostFunc(
                stream, [](void* call) { (*static_cast<std::function<void()>*>(call))(); }, &delay),
            cudaSuccess);
  EXPECT_EQ(cudaMemsetAsync(region.data, scribble, region.size, stream), cudaSuccess);
  return stream;
}

void finish_on_gpu(Stream stream) {
  EXPECT_EQ(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), cudaSuccess);
  cudaStreamDestroy(static_cast<cudaStream_t>(stream));
}
#else
void copy_by_gpu(void* /*to*/, const void* /*from*/, std::size_t /*size*/) { std::abort(); }
Stream scribble_by_gpu(const Region& /*region*/, std::function<void()>& /*delay*/) { std::abort(); }
void finish_on_gpu(Stream /*stream*/) { std::abort(); }
#endif

}  // namespace

void Rig::SetUp() {
  if (GetParam() == Hardware::gpu && gpu_count() == 0) {
    ASSERT_EQ(std::getenv("TESTS_NEED_GPU"), nullptr) << "there is no GPU";
    GTEST_SKIP() << "needs a GPU";
  }
  allocator_ = open_device(MiB);
}

void Rig::TearDown() { finish_scribbling(); }

std::unique_ptr<device::Device> Rig::open_device(std::uint64_t slot_size) {
  if (GetParam() == Hardware::host) return device::host::open_host_device();
  return GetParam() == Hardware::deferred ? deferred.open(device_id())
                                          : device::open_gpu(0, slot_size);
}

LoadOptions Rig::options(std::optional<Route> require) {
  const storage::OpenFile open_file =
      [this, cufile = std::make_shared<storage::cufile::CuFileEngine>(settings, root)](
          const fs::path& path, storage::Opening opening) {
        return open_faulty_store(path, faults, opening, cufile);
      };
  engine::Platform platform{
      storage::make_storage(settings, open_file),
      [this](DeviceId id) {
        return id.is_host() ? device::host::open_host_device()
                            : open_device(device::slot_size(settings));
      },
      [this] { return node::CpuAllowance{{}, cores, cores}; },
  };
  return {.device = device_id(),
          .require = require,
          .engine = Runtime::make_engine(settings, std::move(platform))};
}

Region Rig::upload(const Bytes& bytes) {
  Region region = allocator_->allocate(bytes.size());
  if (GetParam() == Hardware::gpu) {
    copy_by_gpu(region.data, bytes.data(), bytes.size());
  } else {
    std::memcpy(region.device.is_host() ? region.data : deferred.reveal(region.data), bytes.data(),
                bytes.size());
  }
  return region;
}

std::map<std::string, Tensor> Rig::on_device(const TestModel& model) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [info, bytes] : model)
    tensors[info.name] = {info.dtype, info.shape, upload(bytes)};
  return tensors;
}

Bytes Rig::download(const Region& region) {
  Bytes bytes(region.size, '\0');
  if (GetParam() == Hardware::gpu) {
    copy_by_gpu(bytes.data(), region.data, bytes.size());
  } else {
    std::memcpy(bytes.data(), region.device.is_host() ? region.data : deferred.reveal(region.data),
                bytes.size());
  }
  return bytes;
}

Stream Rig::scribble_later(const Region& region) {
  if (GetParam() == Hardware::gpu) return gpu_stream_ = scribble_by_gpu(region, wait_for_release_);
  scribbling_ =
      std::async(std::launch::async, [this, at = deferred.reveal(region.data), size = region.size] {
        wait_for_release_();
        std::memset(at, scribble, size);
      });
  return &scribbling_;
}

void Rig::finish_scribbling() {
  if (std::exchange(delay_held_, false)) released_.release();
  if (scribbling_.valid()) scribbling_.wait();
  if (gpu_stream_ != nullptr) finish_on_gpu(std::exchange(gpu_stream_, nullptr));
}

void Rig::expect_tensor(const Tensor& tensor, const Stored& wanted) {
  SCOPED_TRACE(wanted.info.name);
  EXPECT_EQ(tensor.dtype, wanted.info.dtype);
  EXPECT_EQ(tensor.shape, wanted.info.shape);
  EXPECT_EQ(tensor.memory.device, device_id());
  EXPECT_TRUE(same_values(download(tensor.memory), wanted.bytes, tensor.dtype));
}

void Rig::expect_model(const Loaded& loaded, const TestModel& model) {
  ASSERT_EQ(loaded.tensors.size(), model.size());
  std::uint64_t bytes = 0;
  for (const Stored& wanted : model) {
    expect_tensor(loaded.tensors.at(wanted.info.name), wanted);
    bytes += wanted.bytes.size();
  }
  EXPECT_EQ(loaded.report.bytes, bytes);
  for (const auto& [route, count] : loaded.report.routes) bytes -= count;
  EXPECT_EQ(bytes, 0U) << "the routes do not sum to the bytes";
}

std::string hardware_name(const testing::TestParamInfo<Hardware>& hardware) {
  return std::array{"host", "deferred", "gpu"}.at(static_cast<std::size_t>(hardware.param));
}

}  // namespace headrace::test
