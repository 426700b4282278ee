#include "checkpoint/snapshot.hpp"

#include <algorithm>
#include <ranges>

#include "checkpoint/save_queue.hpp"
#include "engine/piece_iterator.hpp"
#include "util/cancel.hpp"

namespace headrace::checkpoint {
namespace {

const char* place_name(DeviceId source, DeviceId memory) {
  if (source.is_host()) return "host";
  return memory.is_host() ? "pinned" : "gpu";
}

}  // namespace

bool SlabWriter::extend_to(std::uint64_t end, engine::ReportBuilder& report_builder) {
  const std::uint64_t size = pool_.slab_size();
  const std::uint64_t needed = align_up(end, size) / size;
  if (needed <= slabs_.size()) return true;
  if (is_refused_ || needed - slabs_.size() > pool_.spare()) return false;
  try {
    while (slabs_.size() < needed) {
      auto slab = pool_.lease(device_);
      if (!slab) return false;
      captures_.push_back({{slab->bytes, slabs_.size() * size, false,
                            pool_.place() == device::SlabPool::Place::device}});
      slabs_.push_back(std::move(slab));
    }
  } catch (const RouteUnavailable& refusal) {
    report_builder.fallback(refusal.reason());
    is_refused_ = true;
    // Memory is short, so free the slabs that were leased for this tensor.
    slabs_.resize(align_up(end_, size) / size);
    captures_.resize(slabs_.size());
    pool_.trim();
  }
  return !is_refused_;
}

std::optional<std::vector<device::Piece>> SlabWriter::add(const SaveTensor& tensor,
                                                          engine::ReportBuilder& report_builder) {
  // With this alignment, no element lies in two slabs, and the GPU copies at its full rate.
  const std::uint64_t begin = align_up(end_, 256);
  if (!extend_to(begin + tensor.info.bytes(), report_builder)) return std::nullopt;
  std::vector<device::Piece> source = tensor.pieces;
  for (device::Piece& piece : source) piece.origin += begin;

  std::vector<device::Piece> copy;
  const std::uint64_t size = pool_.slab_size();
  end_ = begin;
  for (engine::PieceIterator iterator(source, 0, size); !iterator.done();) {
    auto& [destination, pieces] = captures_[end_ / size];
    const std::uint64_t from =
        std::exchange(end_, iterator.take(pieces, end_, destination.offset + size));
    copy.push_back({from - begin, destination.between(from, end_).data(), {}, 0, end_ - from});
  }
  return copy;
}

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
