#include "snapshot.hpp"

#include <algorithm>
#include <ranges>

namespace headrace {
namespace {

const char* place_name(DeviceId source, DeviceId memory) {
  if (source.is_host()) return "host";
  return memory.is_host() ? "pinned" : "gpu";
}

}  // namespace

Snapshot::Snapshot(Runtime& runtime, std::vector<Outgoing> sources, Stream stream, Tally& tally,
                   const std::function<bool()>& wait_for_room)
    : sources_(std::move(sources)) {
  do {
    lay_out(runtime, tally);
  } while (!is_whole() && wait_for_room());
  try {
    capture(runtime, stream);
  } catch (...) {
    drain();
    throw;
  }
}

Snapshot::~Snapshot() { drain(); }

void Snapshot::lay_out(Runtime& runtime, Tally& tally) {
  shelves_.clear();
  tensors_.clear();
  bytes_.clear();
  for (const Outgoing& source : sources_) {
    Outgoing& tensor = tensors_.emplace_back(source);
    if (source.pieces.empty()) continue;
    const char* place = streamed;
    for (const DeviceId memory : {source.device, DeviceId()}) {
      Shelf& shelf =
          shelves_
              .try_emplace({source.device.ordinal(), memory.ordinal()}, runtime.slabs(memory),
                           runtime.pipeline(source.device).device())
              .first->second;
      if (auto copy = shelf.add(source, tally)) {
        tensor = {source.info, memory, std::move(*copy), nullptr, false};
        place = place_name(source.device, memory);
        break;
      }
    }
    bytes_[place] += source.info.bytes();
  }
}

void Snapshot::capture(Runtime& runtime, Stream stream) {
  // The GPUs go first, and so copy while the host does.
  Device* gpu = nullptr;
  for (const auto& [ordinals, shelf] : std::views::reverse(shelves_)) {
    Device& device = runtime.pipeline(DeviceId::from_ordinal(ordinals.first)).device();
    const bool is_host = device.traits().id.is_host();
    // Their stream holds the host up only where it may still be filling host tensors.
    if (is_host && gpu != nullptr && has_pinned(sources_, *gpu)) wait_for_fences();
    fences_.push_back(
        device.capture(shelf.captures(), is_host && gpu != nullptr ? nullptr : stream));
    if (!is_host) gpu = &device;
  }
}

void Snapshot::wait_for_fences() {
  for (auto& fence : fences_) {
    if (fence) std::exchange(fence, nullptr)->wait();
  }
}

const std::vector<Outgoing>& Snapshot::wait() {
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

}  // namespace headrace
