#include "checkpoint/packer.hpp"

#include <algorithm>
#include <deque>

#include "checkpoint/frame_writer.hpp"
#include "checkpoint/gpu_encoder.hpp"

namespace headrace::checkpoint {
namespace {

constexpr std::uint64_t max_pack_buffer_size = 2 * MiB;
constexpr std::uint64_t cache_line = 64;

// The frames [first, end). They are read into the end of a buffer, and compressed to its start.
struct PackBatch {
  std::size_t first = 0;
  std::size_t end = 0;
  std::uint64_t plain_size = 0;
  std::vector<std::span<std::byte>> stored;  // in the buffer, or in a snapshot
};

class Packer {
 public:
  Packer(const PackSource& source, storage::Store& store, const WriteContext& context)
      : source_(source),
        context_(context),
        writes_remote_(store.remote() != nullptr),
        writer_(framing_, store, context),
        ring_(context.runtime, max_pack_buffer_size) {}

  std::uint64_t run() {
    std::size_t next = 0;
    for (const GpuFrames& frames : source_.on_gpus) {
      const auto encoder = GpuEncoder::open(*frames.gpu, context_.report_builder);
      if (!encoder) continue;
      pack_on_cpu(next, frames.first);
      pack_on_gpu(*encoder, frames);
      next = frames.end;
    }
    pack_on_cpu(next, framing_.count());
    return writer_.finish(source_.header());
  }

 private:
  void pack_on_gpu(GpuEncoder& encoder, const GpuFrames& frames) {
    encoder.run(framing_, frames.first, frames.end, *frames.pieces, context_.stream,
                [&](const EncodedBatch& batch) {
                  for (std::size_t i = 0; i < batch.frames.size(); ++i)
                    writer_.set_entry(framing_.layout(batch.first + i), batch.frames[i].entry);
                  return writer_.append(*frames.gpu, batch.stored, batch.plain_size);
                });
  }

  void pack_on_cpu(std::size_t first, std::size_t end) {
    if (first == end) return;
    plan_batches(first, end);
    ring_.run(
        batches_.size(),
        {.read = [this](engine::RingBatch& batch) { source_.start_read(plain(batch), batch); },
         .transform = std::bind_front(&Packer::encode, this),
         .write =
             [this](engine::RingBatch& batch) {
               const PackBatch& frames = batches_[batch.number];
               writes_.push_back(writer_.append(frames.stored, frames.plain_size));
             },
         .finish =
             [this](engine::RingBatch&) {
               writes_.front()->wait();
               writes_.pop_front();
             },
         .reads_remote = source_.is_remote,
         .writes_remote = writes_remote_});
  }

  void plan_batches(std::size_t first, std::size_t end) {
    batches_.clear();
    std::uint64_t room = 0;
    for (std::size_t frame = first; frame < end; ++frame) {
      const std::uint64_t size = framing_.layout(frame).plain.size;
      if (batches_.empty() || codec::max_stored_size(size) > room) {
        batches_.push_back({.first = frame});
        room = ring_.buffer_size() - cache_line;
      }
      room -= codec::max_stored_size(size);
      batches_.back().end = frame + 1;
      batches_.back().plain_size += size;
    }
  }

  device::BufferView plain(const engine::RingBatch& batch) const {
    const PackBatch& frames = batches_[batch.number];
    const std::uint64_t start = align_down(batch.buffer.size() - frames.plain_size, cache_line);
    return {batch.buffer.subspan(start, frames.plain_size),
            framing_.layout(frames.first).plain.offset};
  }

  void encode(const engine::RingBatch& batch) {
    const device::BufferView view = plain(batch);
    PackBatch& frames = batches_[batch.number];
    std::byte* out = batch.buffer.data();
    for (std::size_t frame = frames.first; frame < frames.end; ++frame) {
      const codec::Framing::FrameLayout layout = framing_.layout(frame);
      const EncodedFrame* const held = source_.encoded.empty() ? nullptr : source_.encoded[frame];
      const codec::FrameEntry entry =
          held != nullptr
              ? held->entry
              : codec::encode_frame(framing_.codec(), layout.planes,
                                    view.between(layout.plain.offset, layout.plain.end()), out);
      writer_.set_entry(layout, entry);
      const std::uint64_t size = entry.stored_size(layout.plain.size);
      std::byte* const start = held != nullptr ? held->stored : std::exchange(out, out + size);
      if (frames.stored.empty() || std::to_address(frames.stored.back().end()) != start)
        frames.stored.emplace_back(start, 0);
      frames.stored.back() = {frames.stored.back().data(), start + size};
    }
  }

  const PackSource& source_;
  const codec::Framing& framing_ = source_.framing;
  const WriteContext& context_;
  const bool writes_remote_;
  FrameWriter writer_;
  engine::HostRing ring_;
  std::vector<PackBatch> batches_;
  std::deque<std::unique_ptr<device::Fence>> writes_;  // end before the ring's buffers
};

}  // namespace

std::uint64_t write_packed(const PackSource& source, storage::Store& store,
                           const WriteContext& context) {
  return Packer(source, store, context).run();
}

}  // namespace headrace::checkpoint
