// MemoryStore: host memory as a Store, so that the pipeline can copy between it and a device.
#pragma once

#include <algorithm>

#include "storage/store.hpp"
#include "telemetry/counters.hpp"
#include "util/error.hpp"

namespace headrace::storage {

/// The buffer stands for a range of a file, and must outlive the store.
class MemoryStore final : public Store {
 public:
  explicit MemoryStore(const device::BufferView& buffer, std::string name = "memory")
      : buffer_(buffer),
        traits_{.name = std::move(name),
                .size = buffer.offset + buffer.bytes.size(),
                .drive = telemetry::memory_drive,
                .in_memory = true} {}

  const StoreTraits& traits() const override { return traits_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override {
    if (offset > traits_.size || out.size() > traits_.size - offset)
      fail(ErrorKind::format, "{}: is truncated", traits_.name);
    std::ranges::copy(buffer_.between(offset, offset + out.size()), out.begin());
  }
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, buffer_.between(offset, offset + bytes.size()).begin());
  }
  SharedReason dma_refusal(Direction /*direction*/) override {
    return share(
        {{"host_memory", "Some bytes were copied to or from host memory, not storage.", ""}});
  }

 private:
  const device::BufferView buffer_;
  const StoreTraits traits_;
};

}  // namespace headrace::storage
