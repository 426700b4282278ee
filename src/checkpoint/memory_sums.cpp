#include "checkpoint/memory_sums.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "engine/runtime.hpp"
#include "engine/strides.hpp"
#include "util/crc32c.hpp"

namespace headrace::checkpoint {

MemorySums::MemorySums(device::Device& device, std::span<const std::span<std::byte>> ranges,
                       Stream stream)
    : count_(ranges.size()) {
  std::vector<device::Piece> pieces;
  pieces.reserve(ranges.size());
  for (const std::span<std::byte> range : ranges) {
    for (std::uint64_t skip = 0; skip < range.size(); skip += segment_size) {
      segments_.push_back({static_cast<std::uint32_t>(pieces.size()),
                           static_cast<std::uint32_t>(std::min(segment_size, range.size() - skip)),
                           skip});
    }
    pieces.push_back({.target = range.data(), .count = range.size()});
  }
  fence_ = device.sum_on_stream({pieces, segments_}, stream);
}

MemorySums::~MemorySums() {
  try {
    if (fence_) fence_->wait();  // the kernels write to memory of the fence
  } catch (...) {                // NOLINT(bugprone-empty-catch): nobody wants the sums any more
  }
}

std::vector<std::uint32_t> MemorySums::wait() {
  if (fence_) std::exchange(fence_, nullptr)->wait();
  std::vector<std::uint32_t> remainders(count_);
  for (const device::Segment& segment : segments_) {
    std::uint32_t& remainder = remainders[segment.piece];
    remainder = crc_move_past(remainder, segment.size) ^ segment.remainder;
  }
  return remainders;
}

std::map<std::string, std::uint32_t> fingerprints_of(const std::map<std::string, Tensor>& tensors,
                                                     std::span<const int> gpus,
                                                     const SaveOptions& options) {
  struct OnDevice {
    std::vector<std::span<std::byte>> ranges;
    std::vector<std::uint32_t*> results;
  };
  std::map<int, OnDevice> by_device;
  std::map<std::string, std::uint32_t> all;
  for (const auto& [name, tensor] : tensors) {
    const std::string layout =
        fmt::format("{} {} {}", to_string(tensor.dtype), tensor.shape, tensor.strides);
    const auto entry = all.emplace_hint(all.end(), name, crc32c(std::as_bytes(std::span(layout))));
    const engine::Footprint covered = engine::check_tensor(Direction::write, name, tensor);
    if (covered.begin == covered.end) continue;
    OnDevice& own = by_device[covered.device.ordinal()];
    const auto start = covered.begin - reinterpret_cast<std::uintptr_t>(tensor.memory.data);
    own.ranges.emplace_back(tensor.memory.data + start, covered.end - covered.begin);
    own.results.push_back(&entry->second);
  }

  const Engine engine = engine::engine_or_shared(options.engine);
  Runtime& runtime = Runtime::of(engine);
  for (const int ordinal : gpus) {
    device::Device& gpu = runtime.pipeline(DeviceId::cuda(ordinal)).device();
    const auto is_pinned = [&](std::span<std::byte> range) { return gpu.is_pinned(range.data()); };
    if (std::ranges::any_of(by_device[DeviceId().ordinal()].ranges, is_pinned))
      gpu.capture({}, options.stream)->wait();
  }
  for (const auto& [ordinal, own] : by_device) {
    const DeviceId id = DeviceId::from_ordinal(ordinal);
    Stream stream = id.is_host() ? nullptr : options.stream;
    const auto sums = MemorySums(runtime.pipeline(id).device(), own.ranges, stream).wait();
    for (std::size_t i = 0; i < sums.size(); ++i) *own.results[i] ^= sums[i];
  }
  return all;
}

}  // namespace headrace::checkpoint
