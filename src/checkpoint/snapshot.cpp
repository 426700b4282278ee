#include "checkpoint/snapshot.hpp"

#include <algorithm>
#include <ranges>

#include "checkpoint/save_queue.hpp"
#include "checkpoint/snapshot_encoding.hpp"
#include "engine/piece_iterator.hpp"

namespace headrace::checkpoint {
namespace {

constexpr std::size_t first_stage_slabs = 4;

const char* place_name(DeviceId source, DeviceId memory) {
  if (source.is_host()) return "host";
  return memory.is_host() ? "pinned" : "gpu";
}

}  // namespace

std::size_t SlabWriter::first_slab_of(std::size_t stage) const {
  // The host's own copies end within the call, so they are all one stage.
  if (stage > 0 && device_.traits().id.is_host()) return SIZE_MAX;
  return ((std::size_t{1} << stage) - 1) * first_stage_slabs;
}

std::size_t SlabWriter::last_stage() const {
  std::size_t stage = 0;
  while (first_slab_of(stage + 1) < captures_.size()) ++stage;
  return stage;
}

std::span<const device::Capture> SlabWriter::captures(std::size_t stage) const {
  const std::size_t end = std::min(captures_.size(), first_slab_of(stage + 1));
  return std::span(captures_).first(end).subspan(first_slab_of(stage));
}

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

std::pair<std::span<std::byte>, bool> SlabWriter::take(std::uint64_t size,
                                                       engine::ReportBuilder& report_builder) {
  const std::uint64_t slab = pool_.slab_size();
  const std::uint64_t begin = end_ % slab + size > slab ? align_up(end_, slab) : end_;
  if (!extend_to(begin + size, report_builder)) return {};
  end_ = begin + size;
  return {slabs_[begin / slab]->bytes.subspan(begin % slab, size), begin % slab == 0};
}

Snapshot::Snapshot(Runtime& runtime, std::vector<SaveTensor> sources, Stream stream,
                   std::optional<Codec> codec, engine::ReportBuilder& report_builder)
    : sources_(std::move(sources)) {
  do {
    lay_out(runtime, stream, codec == Codec::ans, report_builder);
  } while (!is_whole() && SaveQueue::get().wait_for_oldest(0));
  capture(runtime, stream);
}

SlabWriter& Snapshot::writer_for(Runtime& runtime, DeviceId source, DeviceId memory) {
  return writers_
      .try_emplace({source.ordinal(), memory.ordinal()}, runtime.slabs(memory),
                   runtime.pipeline(source).device())
      .first->second;
}

// Makes the tensor stand for its plain copy in that memory, if there is room.
bool Snapshot::place(Runtime& runtime, SaveTensor& tensor, DeviceId memory,
                     engine::ReportBuilder& report_builder) {
  SlabWriter& writer = writer_for(runtime, tensor.device, memory);
  auto copy = writer.add(tensor, report_builder);
  if (!copy) return false;
  bytes_[place_name(tensor.device, memory)] += tensor.info.bytes();
  tensor = {tensor.info, memory, std::move(*copy), nullptr, false, {}, writer.last_stage()};
  return true;
}

void Snapshot::lay_out(Runtime& runtime, Stream stream, bool encodes,
                       engine::ReportBuilder& report_builder) {
  writers_.clear();
  bytes_.clear();
  tensors_ = sources_;
  std::map<int, std::vector<SaveTensor*>> to_encode;  // by their GPU's ordinal
  for (SaveTensor& tensor : tensors_) {
    if (tensor.pieces.empty() || place(runtime, tensor, tensor.device, report_builder)) continue;
    if (encodes && !tensor.device.is_host() && has_own_frames(tensor)) {
      to_encode[tensor.device.ordinal()].push_back(&tensor);
    } else {
      place(runtime, tensor, DeviceId(), report_builder);
    }
  }
  for (const auto& [ordinal, tensors] : to_encode) {
    const DeviceId gpu = DeviceId::from_ordinal(ordinal);
    if (const auto encoder = GpuEncoder::open(runtime.pipeline(gpu), report_builder)) {
      const std::uint64_t stored = encode_into_slabs(
          *encoder, tensors, stream, writer_for(runtime, gpu, DeviceId()), report_builder);
      if (stored > 0) bytes_[place_name(gpu, DeviceId())] += stored;
    } else {
      for (SaveTensor* tensor : tensors) place(runtime, *tensor, DeviceId(), report_builder);
    }
  }
  for (const SaveTensor& tensor : tensors_) {
    if (tensor.is_source && !tensor.pieces.empty()) bytes_[streamed] += tensor.info.bytes();
  }
}

void Snapshot::capture(Runtime& runtime, Stream stream) {
  // The GPUs' copies are queued first, so that they run while the host copies.
  device::Device* gpu = nullptr;
  for (const auto& [ordinals, writer] : std::views::reverse(writers_)) {
    device::Device& device = runtime.pipeline(DeviceId::from_ordinal(ordinals.first)).device();
    const bool is_host = device.traits().id.is_host();
    // The host waits for a GPU's stream only if that may still be filling pinned host tensors.
    if (is_host && gpu != nullptr && has_pinned(sources_, *gpu)) stages_.front().fences.wait();
    for (std::size_t stage = 0; stage <= writer.last_stage(); ++stage) {
      if (stage == stages_.size()) passed_.emplace_back(stages_.emplace_back().passed.get_future());
      stages_[stage].fences.add(
          device.capture(writer.captures(stage), is_host && gpu != nullptr ? nullptr : stream));
    }
    if (!is_host) gpu = &device;
  }
}

const std::vector<SaveTensor>& Snapshot::wait() {
  for (; !stages_.empty(); stages_.pop_front()) {
    try {
      stages_.front().fences.wait();
      stages_.front().passed.set_value();
    } catch (...) {
      stages_.front().passed.set_exception(std::current_exception());
    }
  }
  for (const std::shared_future<void>& stage : passed_) stage.get();
  sources_.clear();
  return tensors_;
}

}  // namespace headrace::checkpoint
