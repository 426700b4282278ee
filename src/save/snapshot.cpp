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
  const bool has_gpu = !shelves_.empty() && shelves_.rbegin()->first.first >= 0;
  // The GPUs copy while the host does. Their stream must not hold the host up.
  for (const auto& [ordinals, shelf] : std::views::reverse(shelves_)) {
    const DeviceId source = DeviceId::from_ordinal(ordinals.first);
    fences_.push_back(runtime.pipeline(source).device().capture(
        shelf.captures(), source.is_host() && has_gpu ? nullptr : stream));
  }
}

const std::vector<Outgoing>& Snapshot::wait() {
  for (auto& fence : fences_) {
    if (fence) std::exchange(fence, nullptr)->wait();
  }
  sources_.clear();
  return tensors_;
}

void Snapshot::drain() noexcept {
  while (std::ranges::any_of(fences_, [](const auto& fence) { return fence != nullptr; })) {
    try {
      wait();
    } catch (...) {  // NOLINT(bugprone-empty-catch): nobody wants these copies any more
    }
  }
}

}  // namespace headrace
