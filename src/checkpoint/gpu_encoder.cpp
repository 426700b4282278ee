#include "checkpoint/gpu_encoder.hpp"

#include <array>
#include <future>

#include "device/fence_set.hpp"
#include "util/cancel.hpp"
#include "util/reason.hpp"

namespace headrace::checkpoint {
namespace {

// One batch is encoded, one awaits its sizes' return, and the others keep the link or the drive
// busy. Two more buffers of that size hold the plain bytes and the encoder's work.
constexpr std::size_t encoded_buffers = 4;

// One batch, from its encoding until its stored bytes have moved.
class BatchInFlight {
 public:
  // Starts encoding as many frames from `first` on as fit, and returns the next frame's number.
  std::size_t start(device::Device& device, const device::EncodeBuffers& buffers,
                    const codec::Framing& framing, std::size_t first, std::size_t end,
                    engine::PieceIterator& iterator) {
    first_ = first;
    stored_ = buffers.stored;
    frames_.clear();
    pieces_.clear();
    plain_ = {framing.layout(first).plain.offset, 0};
    std::uint64_t room = stored_.size();
    for (; first < end && frames_.size() < device::max_encoded_frames; ++first) {
      const codec::Framing::FrameLayout layout = framing.layout(first);
      if (codec::max_stored_size(layout.plain.size) > room) break;
      room -= codec::max_stored_size(layout.plain.size);
      frames_.push_back({.plain_offset = plain_.size,
                         .plain_size = static_cast<std::uint32_t>(layout.plain.size),
                         .entry = {layout.planes}});
      plain_.size += layout.plain.size;
    }
    iterator.take(pieces_, plain_.offset, plain_.end());
    segments_ = device::segments_of(pieces_);
    encoded_.add(device.encode(buffers, {plain_, frames_}, {pieces_, segments_}));
    return first;
  }

  // Waits for the encoding, and returns whether `take` took the batch.
  bool hand_over(const GpuEncoder::Take& take) {
    encoded_.wait();
    device::add_to_checksums(pieces_, segments_);
    std::uint64_t size = 0;
    for (const device::CodedFrame& frame : frames_)
      size += frame.entry.stored_size(frame.plain_size);
    moved_ = take({first_, frames_, plain_.size, stored_.first(size)});
    return moved_ != nullptr;
  }

  void wait_until_moved() {
    if (moved_) std::exchange(moved_, nullptr)->wait();
  }

 private:
  std::size_t first_ = 0;
  Extent plain_;
  std::span<std::byte> stored_;
  std::vector<device::CodedFrame> frames_;
  std::vector<device::Piece> pieces_;
  std::vector<device::Segment> segments_;
  device::FenceSet encoded_;  // ends before what the device fills in
  std::unique_ptr<device::Fence> moved_;
};

}  // namespace

std::unique_ptr<GpuEncoder> GpuEncoder::open(engine::Pipeline& pipeline,
                                             engine::ReportBuilder& report_builder) {
  if (!pipeline.codec_scratch().is_enabled()) return nullptr;
  try {
    return std::make_unique<GpuEncoder>(pipeline.device(),
                                        pipeline.codec_scratch().lease_for_encoding());
  } catch (const RouteUnavailable& refusal) {
    report_builder.fallback(refusal.reason());
    return nullptr;
  }
}

void GpuEncoder::wait_for_stream(Stream stream) {
  if (device_.is_idle(stream)) return;
  const auto reached = std::make_shared<std::promise<void>>();
  const std::future<void> future = reached->get_future();
  device_.after(stream, [reached] { reached->set_value(); });
  while (future.wait_for(cancel_check_interval) != std::future_status::ready) check_cancelled();
}

void GpuEncoder::run(const codec::Framing& framing, std::size_t first, std::size_t end,
                     engine::PieceIterator& pieces, std::optional<Stream> stream,
                     const Take& take) {
  if (stream) wait_for_stream(*stream);
  const std::span scratch(scratch_->data, scratch_->size);
  constexpr std::uint64_t extra = device::EncodeBuffers::work_extra;
  const std::uint64_t size =
      align_down((scratch.size() - extra) / (encoded_buffers + 2), device::scratch_alignment);
  std::array<BatchInFlight, encoded_buffers> batches;
  BatchInFlight* previous = nullptr;
  std::size_t turn = 0;
  for (; first < end || previous != nullptr; ++turn) {
    const std::size_t own = turn % batches.size();
    BatchInFlight* const next = first < end ? &batches.at(own) : nullptr;
    batches.at(own).wait_until_moved();
    if (next != nullptr) {
      first = next->start(device_,
                          {.plain = scratch.subspan(encoded_buffers * size, size),
                           .work = scratch.last(scratch.size() - (encoded_buffers + 1) * size),
                           .stored = scratch.subspan(own * size, size)},
                          framing, first, end, pieces);
    }
    if (previous != nullptr && !previous->hand_over(take)) break;
    previous = next;
    check_cancelled();
  }
  for (std::size_t i = 0; i < batches.size(); ++i)
    batches.at((turn + i) % batches.size()).wait_until_moved();
}

}  // namespace headrace::checkpoint
