#include "storage/cufile/cufile_engine.hpp"

#include "device/staging_memory.hpp"

namespace headrace::storage::cufile {

CuFileEngine::CuFileEngine(const node::Settings& settings, std::filesystem::path root)
    : session_(settings, std::move(root)),
      depth_(static_cast<unsigned>(settings.queue_depth)),
      // Lustre sends small requests through the host even where it has DMA.
      trial_size_(std::min(MiB, device::slot_size(settings))) {}

void CuFileEngine::run(std::function<void()> call) {
  auto& pool = pool_.get();
  std::unique_lock lock(mutex_);
  if (!pool) pool.emplace("headrace-cufile", 4 * depth_);
  lock.unlock();
  pool->submit(std::move(call));
}

CuFileEngine::Registered CuFileEngine::register_memory(device::Device& device,
                                                       std::span<std::byte> memory) {
  const Calls& calls = session_.library().calls();
  Status status{};
  device.as_current([&] { status = calls.cuFileBufRegister(memory.data(), memory.size(), 0); });
  if (status.code != cufile::ok) return nullptr;
  Registered registered(new std::span(memory),
                        [&device, &calls, process = process_id()](std::span<std::byte>* held) {
                          const std::unique_ptr<std::span<std::byte>> owned(held);
                          if (process == process_id())
                            device.as_current([&] { calls.cuFileBufDeregister(held->data()); });
                        });
  const std::lock_guard lock(mutex_);
  std::erase_if(registered_, [](const auto& entry) { return entry.second.expired(); });
  registered_[memory.data()] = registered;
  return registered;
}

CuFileEngine::Registered CuFileEngine::find(std::span<const std::byte> memory) {
  std::unique_lock lock(mutex_);
  const auto after = registered_.upper_bound(memory.data());
  if (after == registered_.begin()) return nullptr;
  Registered found = std::prev(after)->second.lock();
  lock.unlock();
  const bool holds = found && memory.data() + memory.size() <= found->data() + found->size();
  return holds ? found : nullptr;
}

bool CuFileEngine::has_passed(const Trial& trial) {
  const std::lock_guard lock(mutex_);
  return passed_.contains(trial);
}

void CuFileEngine::set_passed(const Trial& trial, bool passed) {
  const std::lock_guard lock(mutex_);
  if (passed) {
    passed_.insert(trial);
  } else {
    passed_.erase(trial);
  }
}

std::span<std::byte> CuFileEngine::trial_memory(device::Device& device) {
  const std::lock_guard lock(mutex_);
  Region& memory = trial_memory_[device.traits().id.ordinal()];
  if (memory.data == nullptr) memory = device::allocate_for_dma(device, trial_size_);
  return {memory.data, memory.size};
}

}  // namespace headrace::storage::cufile
