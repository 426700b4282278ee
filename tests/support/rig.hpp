// A fixture that runs one test on the host, on the deferred device, and on a real GPU.
#pragma once

#include <semaphore>

#include "deferred_device.hpp"
#include "engine/runtime.hpp"
#include "faulty_store.hpp"
#include "test_model.hpp"

namespace headrace::test {

enum class Hardware : std::uint8_t { host, deferred, gpu };

class Rig : public testing::TestWithParam<Hardware> {
 protected:
  /// Skips where the hardware is missing; or fails, if TESTS_NEED_GPU is set.
  void SetUp() override;
  void TearDown() override;

  static DeviceId device_id() {
    return GetParam() == Hardware::host ? DeviceId() : DeviceId::cuda(0);
  }
  std::unique_ptr<device::Device> open_device(std::uint64_t slot_size);
  /// For a new engine made from `settings`, `cores` and `faults`.
  LoadOptions options(std::optional<Route> require = std::nullopt);

  Region upload(const Bytes& bytes);
  std::map<std::string, Tensor> on_device(const TestModel& model);
  Bytes download(const Region& region);
  /// A stream whose queued work overwrites the region some time from now. Not for the host.
  Stream scribble_later(const Region& region);
  /// Makes the next such stream wait for `finish_scribbling` instead.
  void hold_stream() {
    delay_ = std::chrono::seconds(60);
    delay_held_ = true;
  }
  void finish_scribbling();

  void expect_tensor(const Tensor& tensor, const Stored& wanted);
  void expect_model(const Loaded& loaded, const TestModel& model);

  Folder folder;
  Random random{7};
  /// Small slots, so that small models take many. Cold files stay cold.
  node::Settings settings{.threads = 4,
                          .pinned_budget = 2 * MiB,
                          .chunk_size = 128 * KiB,
                          .queue_depth = 4,
                          .page_cache = PageCacheMode::bypass,
                          .direct = false};
  fs::path root = "/";  ///< Where cuFile's cheap checks look.
  unsigned cores = 4;
  StoreFaults faults;
  DeferredGpu deferred{11};

 private:
  std::unique_ptr<device::Device> allocator_;
  DeferredGpu::Stream scribbling_;
  Stream gpu_stream_ = nullptr;
  std::chrono::milliseconds delay_{150};
  bool delay_held_ = false;
  std::binary_semaphore released_{0};
  std::function<void()> wait_for_release_ = [this] {
    static_cast<void>(released_.try_acquire_for(delay_));
  };
};

inline constexpr std::array every_route{Route::staged, Route::cached, Route::mapped};
inline constexpr std::array every_hardware{Hardware::host, Hardware::deferred, Hardware::gpu};
std::string hardware_name(const testing::TestParamInfo<Hardware>& hardware);

}  // namespace headrace::test
