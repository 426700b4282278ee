#include "checkpoint/packer.hpp"

#include <algorithm>
#include <deque>

#include "format/packed/packed.hpp"
#include "util/reason.hpp"

namespace headrace::checkpoint {
namespace {

constexpr std::uint64_t max_pack_buffer_size = 2 * MiB;
constexpr std::uint64_t cache_line = 64;
// A write that makes a file longer runs alone, so blocks are reserved this far ahead.
constexpr std::uint64_t reserve_step = 128 * MiB;

// The frames [first, end). They are read into the end of a buffer, and compressed to its start.
struct PackBatch {
  std::size_t first = 0;
  std::size_t end = 0;
  std::uint64_t plain_size = 0;
  std::uint64_t stored_size = 0;
};

std::vector<PackBatch> plan_batches(const codec::Framing& framing, std::uint64_t buffer_size) {
  std::vector<PackBatch> batches;
  std::uint64_t room = 0;
  for (std::size_t frame = 0; frame < framing.count(); ++frame) {
    const std::uint64_t size = framing.layout(frame).plain.size;
    if (batches.empty() || codec::max_stored_size(size) > room) {
      batches.push_back({.first = frame});
      room = buffer_size - cache_line;
    }
    room -= codec::max_stored_size(size);
    batches.back().end = frame + 1;
    batches.back().plain_size += size;
  }
  return batches;
}

// A part of a frame has no uncompressed size, so a report can count a file's bytes by route only if
// they all take one route. A file that bypasses the page cache is therefore written in whole blocks
// throughout. Each batch leaves its last, partial block to the next. The first and last blocks are
// padded; the header overwrites the one padding, and the other is cut off.
class Packer {
 public:
  Packer(const PackSource& source, Codec codec, storage::Store& store, const WriteContext& context)
      : source_(source),
        codec_(codec),
        store_(store),
        context_(context),
        ring_(context.runtime, max_pack_buffer_size),
        batches_(plan_batches(framing_, ring_.buffer_size())),
        index_(framing_.index_size(), '\0'),
        end_(format::packed::packed_header_size(framing_)),
        max_size_(end_ + framing_.data().size + framing_.count() * codec::frame_alignment),
        block_size_(block_size()),
        partial_block_(end_ % block_size_) {}

  std::uint64_t run() {
    reserve_beyond(end_);
    ring_.run(
        batches_.size(),
        {.read = [this](engine::RingBatch& batch) { source_.start_read(plain(batch), batch); },
         .transform = std::bind_front(&Packer::encode, this),
         .write = std::bind_front(&Packer::start_writing, this),
         .finish = std::bind_front(&Packer::count, this),
         .reads_remote = source_.is_remote,
         .writes_remote = store_.remote() != nullptr});
    store_.shorten(end_);
    const std::string header =
        format::packed::packed_header(codec_, framing_, source_.header(), std::move(index_));
    store_.write(0, std::as_bytes(std::span(header)));
    return end_;
  }

 private:
  // What one batch's write needs until it has ended.
  struct Write {
    std::vector<std::byte> carried;  // the partial block that earlier batches left
    engine::ReportBuilder report_builder{engine::ReportBuilder::Clocks::wall_until_idle};
  };

  // 1 for a file that goes to a server, or through the page cache as a small one does.
  std::uint64_t block_size() const {
    const bool is_small = max_size_ < ring_.pipeline().sizing().min_large_range();
    const Route route = context_.require.value_or(is_small ? Route::cached : Route::staged);
    const bool bypasses =
        route == Route::staged && store_.remote() == nullptr && !store_.traits().in_memory;
    return bypasses ? std::max(store_.traits().alignment, page_size()) : 1;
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
    for (std::size_t frame = frames.first; frame < frames.end; ++frame) {
      const codec::Framing::FrameLayout layout = framing_.layout(frame);
      const codec::FrameEntry entry = codec::encode_frame(
          codec_, layout.planes, view.between(layout.plain.offset, layout.plain.end()),
          &batch.buffer[frames.stored_size]);
      codec::Framing::write_entry(index_, layout, entry);
      frames.stored_size += entry.stored_size(layout.plain.size);
    }
  }

  void start_writing(engine::RingBatch& batch) {
    const std::span stored = batch.buffer.first(batches_[batch.number].stored_size);
    const std::uint64_t begin = std::exchange(end_, end_ + stored.size());
    if (end_ > reserved_) reserve_beyond(end_);
    const std::uint64_t blocks_end = align_down(end_, block_size_);
    const std::span now = stored.first(std::max(begin, blocks_end) - begin);
    Write& write = writes_.emplace_back();
    if (!now.empty()) write.carried = std::exchange(partial_block_, {});
    std::ranges::copy(stored.subspan(now.size()), std::back_inserter(partial_block_));

    std::vector<device::Piece> pieces;
    const auto add = [&](std::uint64_t offset, std::span<std::byte> bytes) {
      if (!bytes.empty())
        pieces.push_back({.origin = offset, .target = bytes.data(), .count = bytes.size()});
    };
    add(begin - write.carried.size(), write.carried);
    add(begin, now);
    if (batch.number + 1 == batches_.size()) {
      partial_block_.resize(align_up(partial_block_.size(), block_size_));
      add(blocks_end, partial_block_);
    }
    batch.start(ring_.pipeline(), write.report_builder,
                {.direction = Direction::write,
                 .require = context_.require,
                 .is_bulk_write = block_size_ > 1},
                store_, pieces);
  }

  // An upload must know at once how large it could become. On tmpfs nothing is reserved, since
  // the encoders would be idle while this thread waited for the pages.
  void reserve_beyond(std::uint64_t offset) {
    if (store_.traits().in_memory) return;
    const std::uint64_t end =
        store_.remote() != nullptr ? max_size_ : std::min(max_size_, offset + reserve_step);
    store_.reserve({reserved_, end - reserved_});
    reserved_ = end;
  }

  // A batch that wrote nothing, since it did not complete a block, counts with the next.
  void count(const engine::RingBatch& batch) {
    const Report written = writes_.front().report_builder.report();
    writes_.pop_front();
    for (const Reason& reason : written.fallbacks) context_.report_builder.fallback(reason);
    for (; !written.routes.empty() && counted_ <= batch.number; ++counted_) {
      context_.report_builder.count(written.routes.begin()->first, batches_[counted_].plain_size,
                                    batches_[counted_].stored_size);
    }
  }

  const PackSource& source_;
  const codec::Framing& framing_ = source_.framing;
  const Codec codec_;
  storage::Store& store_;
  const WriteContext& context_;
  engine::HostRing ring_;
  std::vector<PackBatch> batches_;
  std::string index_;  // each encoder writes its own frames' entries
  std::uint64_t end_;
  const std::uint64_t max_size_;
  const std::uint64_t block_size_;
  std::vector<std::byte> partial_block_;  // the bytes before `end_` that no write has taken
  std::deque<Write> writes_;
  std::uint64_t reserved_ = 0;
  std::size_t counted_ = 0;  // batches
};

}  // namespace

std::uint64_t write_packed(const PackSource& source, Codec codec, storage::Store& store,
                           const WriteContext& context) {
  context.report_builder.add_device(DeviceId(),
                                    context.runtime.pipeline(DeviceId()).sizing().threads);
  context.report_builder.not_direct(packed_reason());
  return Packer(source, codec, store, context).run();
}

}  // namespace headrace::checkpoint
