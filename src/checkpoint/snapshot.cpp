#include "checkpoint/snapshot.hpp"

#include <algorithm>
#include <ranges>

#include "checkpoint/save_queue.hpp"
#include "util/cancel.hpp"

namespace headrace::checkpoint {
namespace {

const char* place_name(DeviceId source, DeviceId memory) {
  if (source.is_host()) return "host";
  return memory.is_host() ? "pinned" : "gpu";
}

}  // namespace

Snapshot::Snapshot(Runtime& runtime, std::vector<SaveTensor> sources, Stream stream,
                   engine::ReportBuilder& report_builder)
    : sources_(std::move(sources)) {
  do {
    lay_out(runtime, report_builder);
  } while (!is_whole() && SaveQueue::get().wait_for_oldest(0));
  try {
    capture(runtime, stream);
  } catch (...) {
    drain();
    throw;
  }
}

Snapshot::~Snapshot() { drain(); }

void Snapshot::lay_out(Runtime& runtime, engine::ReportBuilder& report_builder) {
  writers_.clear();
  tensors_.clear();
  bytes_.clear();
  for (const SaveTensor& source : sources_) {
    SaveTensor& tensor = tensors_.emplace_back(source);
    if (source.pieces.empty()) continue;
    const char* place = streamed;
    for (const DeviceId memory : {source.device, DeviceId()}) {
      SlabWriter& writer =
          writers_
              .try_emplace({source.device.ordinal(), memory.ordinal()}, runtime.slabs(memory),
                           runtime.pipeline(source.device).device())
              .first->second;
      if (auto copy = writer.add(source, report_builder)) {
        tensor = {source.info, memory, std::move(*copy), nullptr, false};
        place = place_name(source.device, memory);
        break;
      }
    }
    bytes_[place] += source.info.bytes();
  }
}

void Snapshot::capture(Runtime& runtime, Stream stream) {
  // The GPUs' copies are queued first, so that they run while the host copies.
  device::Device* gpu = nullptr;
  for (const auto& [ordinals, writer] : std::views::reverse(writers_)) {
    device::Device& device = runtime.pipeline(DeviceId::from_ordinal(ordinals.first)).device();
    const bool is_host = device.traits().id.is_host();
    // The host waits for a GPU's stream only if that may still be filling pinned host tensors.
    if (is_host && gpu != nullptr && has_pinned(sources_, *gpu)) wait_for_fences();
    fences_.push_back(
        device.capture(writer.captures(), is_host && gpu != nullptr ? nullptr : stream));
    if (!is_host) gpu = &device;
  }
}

void Snapshot::wait_for_fences() {
  const auto scope = CancelScope::uninterruptible();  // a slab must not be freed during its copy
  for (auto& fence : fences_) {
    if (fence) std::exchange(fence, nullptr)->wait();
  }
}

const std::vector<SaveTensor>& Snapshot::wait() {
  wait_for_fences();
  sources_.clear();
  return tensors_;
}

void Snapshot::drain() noexcept {
  while (std::ranges::any_of(fences_, [](const auto& fence) { return fence != nullptr; })) {
    try {
      wait_for_fences();
    } catch (...) {  // NOLINT(bugprone-empty-catch): nobody wants these copies any more
    }
  }
}

}  // namespace headrace::checkpoint
