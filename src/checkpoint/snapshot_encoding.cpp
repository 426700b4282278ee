#include "checkpoint/snapshot_encoding.hpp"

#include <deque>

#include "device/fence_set.hpp"

namespace headrace::checkpoint {
namespace {

// Keeps the checksum of each frame's plain bytes. A file's checksum blocks are made of whole
// frames.
class FrameChecksums final : public device::BlockSums {
 public:
  FrameChecksums(Extent tensor, std::span<EncodedFrame> frames)
      : device::BlockSums(tensor, codec::frame_size), frames_(frames) {}

 private:
  void on_block(std::uint64_t number, std::uint32_t crc) override {
    frames_[number].plain_crc = crc;
  }

  const std::span<EncodedFrame> frames_;
};

// Starts copying as many of the batch's frames as fit to slabs, and records their places.
std::unique_ptr<device::Fence> copy_to_slabs(const EncodedBatch& batch, std::span<EncodedFrame> out,
                                             SlabWriter& slabs,
                                             engine::ReportBuilder& report_builder) {
  std::vector<std::span<std::byte>> runs;  // one for each slab
  for (std::size_t i = 0; i < batch.frames.size(); ++i) {
    const codec::FrameEntry& entry = batch.frames[i].entry;
    const auto [room, starts_slab] =
        slabs.take(entry.stored_size(batch.frames[i].plain_size), report_builder);
    if (room.empty()) break;
    out[i].entry = entry;
    out[i].stored = room.data();
    if (runs.empty() || starts_slab) runs.push_back(room);
    runs.back() = {runs.back().data(), room.data() + room.size()};
  }
  auto copies = std::make_unique<device::FenceSet>();
  std::byte* from = batch.stored.data();
  for (const std::span run : runs) {
    const device::Piece piece{.target = from, .count = run.size()};
    copies->add(slabs.device().collect({run}, {{&piece, 1}}, device::CopyMode::async));
    from += run.size();
  }
  return copies;
}

}  // namespace

std::uint64_t encode_into_slabs(GpuEncoder& encoder, std::span<SaveTensor* const> tensors,
                                Stream stream, SlabWriter& slabs,
                                engine::ReportBuilder& report_builder) {
  // The tensors are encoded as if they were one file.
  codec::Framing framing(Codec::ans, 0);
  std::vector<std::size_t> first_frames{0};
  for (const SaveTensor* tensor : tensors) {
    framing.add(tensor->info);
    first_frames.push_back(framing.count());
  }
  const auto frames = std::make_shared<std::vector<EncodedFrame>>(framing.count());
  const auto frames_of = [&](std::size_t i) {
    return std::span(*frames).subspan(first_frames[i], first_frames[i + 1] - first_frames[i]);
  };
  std::deque<FrameChecksums> checksums;
  std::vector<device::Piece> pieces;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::uint64_t offset = framing.layout(first_frames[i]).plain.offset;
    checksums.emplace_back(Extent{offset, tensors[i]->info.bytes()}, frames_of(i));
    for (const device::Piece& piece : tensors[i]->pieces) {
      pieces.push_back(piece);
      pieces.back().origin += offset;
      pieces.back().sums = &checksums.back();
    }
  }

  const auto is_copied = [&](std::size_t end) { return (*frames)[end - 1].stored != nullptr; };
  engine::PieceIterator iterator(pieces, 0, UINT32_MAX);
  encoder.run(framing, 0, framing.count(), iterator, stream, [&](const EncodedBatch& batch) {
    if (batch.first > 0 && !is_copied(batch.first)) return std::unique_ptr<device::Fence>();
    return copy_to_slabs(batch, std::span(*frames).subspan(batch.first), slabs, report_builder);
  });

  std::uint64_t stored_bytes = 0;
  for (std::size_t i = 0; i < tensors.size() && is_copied(first_frames[i + 1]); ++i) {
    for (std::size_t frame = first_frames[i]; frame < first_frames[i + 1]; ++frame)
      stored_bytes += (*frames)[frame].entry.stored_size(framing.layout(frame).plain.size);
    *tensors[i] = {tensors[i]->info, DeviceId(), {}, frames, false, frames_of(i)};
  }
  return stored_bytes;
}

}  // namespace headrace::checkpoint
