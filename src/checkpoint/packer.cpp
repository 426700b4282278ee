#include "checkpoint/packer.hpp"

#include <algorithm>
#include <future>

#include "device/staging_memory.hpp"
#include "format/packed/packed.hpp"
#include "util/cancel.hpp"
#include "util/reason.hpp"
#include "util/threads.hpp"

namespace headrace::checkpoint {
namespace {

constexpr std::uint64_t max_pack_buffer_size = 2 * MiB;
constexpr std::uint64_t cache_line = 64;
// A write that makes a file longer runs alone, so blocks are reserved this far ahead.
constexpr std::uint64_t reserve_step = 128 * MiB;

// The frames [first, end). They are read into the end of the buffer, and compressed to its start.
struct PackBatch {
  std::size_t first = 0;
  std::size_t end = 0;
  std::span<std::byte> buffer;
  device::BufferView plain;
  PackReads reads;
  std::future<std::uint64_t> stored_size;
  engine::ReportBuilder written{engine::ReportBuilder::Clocks::wall_until_idle};
  std::optional<engine::Transfer> write;
};

// How many batches are in each stage at once.
struct StageDepths {
  std::size_t reading = 0;
  std::size_t encoding = 0;
  std::size_t writing = 0;

  std::size_t batches() const { return reading + encoding + writing + 1; }
};

// Divides the buffers that the budget allows among the stages. A remote source or destination gets
// all the spare ones, since a server needs many requests in flight.
StageDepths depths_for(const engine::Sizing& sizing, std::size_t buffers, bool reads_remote,
                       bool writes_remote) {
  const std::size_t third = (buffers - 1) / 3;
  const std::size_t local = std::min<std::size_t>(third, sizing.queue_depth);
  StageDepths depths{local, std::min<std::size_t>(third, sizing.threads + 2), local};
  const std::size_t share = (buffers - depths.batches()) / (reads_remote && writes_remote ? 2 : 1);
  if (reads_remote) depths.reading += share;
  if (writes_remote) depths.writing += share;
  return depths;
}

class Packer {
 public:
  Packer(const PackSource& source, Codec codec, storage::Store& store, const WriteContext& context)
      : source_(source),
        codec_(codec),
        store_(store),
        context_(context),
        pipeline_(context.runtime.pipeline(DeviceId())),
        buffer_size_(std::min(max_pack_buffer_size, pipeline_.sizing().slot_size)),
        depths_(depths_for(pipeline_.sizing(),
                           context.runtime.settings().pinned_budget / buffer_size_,
                           source.is_remote, store.remote() != nullptr)),
        ring_(depths_.batches() * buffer_size_, std::nullopt),
        index_(framing_.index_size(), '\0'),
        end_(format::packed::packed_header_size(framing_)),
        max_size_(end_ + framing_.data().size + framing_.count() * codec::frame_alignment),
        encoders_("headrace-pack", pipeline_.sizing().threads) {
    if (ring_.bytes().empty()) throw std::bad_alloc();
  }

  std::uint64_t run() {
    reserve_beyond(end_);
    // In each turn, one batch enters each stage, once it has finished the stage before.
    for (std::size_t turn = 0; next_frame_ < framing_.count() || !batches_.empty(); ++turn) {
      if (next_frame_ < framing_.count()) start_reading(turn);
      const std::size_t to_encode = turn - depths_.reading;
      if (PackBatch* batch = find(to_encode)) start_encoding(*batch);
      if (PackBatch* batch = find(to_encode - depths_.encoding)) start_writing(*batch);
      if (find(to_encode - depths_.encoding - depths_.writing) != nullptr) finish_oldest();
      check_cancelled();
    }
    store_.shorten(end_);
    const std::string header =
        format::packed::packed_header(codec_, framing_, source_.header(), std::move(index_));
    store_.write(0, std::as_bytes(std::span(header)));
    return end_;
  }

 private:
  // The batch of this number, or null if it is not in flight, as when the number has wrapped.
  PackBatch* find(std::size_t number) {
    return number - batches_done_ < batches_.size() ? &batches_[number - batches_done_] : nullptr;
  }

  void start_reading(std::size_t number) {
    PackBatch& batch = batches_.emplace_back();
    batch.buffer = ring_.bytes().subspan(number % depths_.batches() * buffer_size_, buffer_size_);
    batch.first = next_frame_;
    std::uint64_t size = 0;
    for (std::uint64_t room = buffer_size_ - cache_line; next_frame_ < framing_.count();
         ++next_frame_) {
      const std::uint64_t next = framing_.layout(next_frame_).plain.size;
      if (codec::max_stored_size(next) > room) break;
      room -= codec::max_stored_size(next);
      size += next;
    }
    batch.end = next_frame_;
    batch.plain = {batch.buffer.subspan(align_down(buffer_size_ - size, cache_line), size),
                   framing_.layout(batch.first).plain.offset};
    source_.start_read(batch.plain, batch.reads);
  }

  void start_encoding(PackBatch& batch) {
    for (engine::Transfer& transfer : batch.reads.transfers) transfer.wait();
    const auto task = std::make_shared<std::packaged_task<std::uint64_t()>>(
        [this, &batch] { return encode(batch); });
    batch.stored_size = task->get_future();
    encoders_.submit([task] { (*task)(); });
  }

  std::uint64_t encode(const PackBatch& batch) {
    std::uint64_t size = 0;
    for (std::size_t frame = batch.first; frame < batch.end; ++frame) {
      const codec::Framing::FrameLayout layout = framing_.layout(frame);
      const codec::FrameEntry entry = codec::encode_frame(
          codec_, layout.planes, batch.plain.between(layout.plain.offset, layout.plain.end()),
          &batch.buffer[size]);
      codec::Framing::write_entry(index_, layout, entry);
      size += entry.stored_size(layout.plain.size);
    }
    return size;
  }

  void start_writing(PackBatch& batch) {
    const device::Piece piece{
        .origin = end_, .target = batch.buffer.data(), .count = batch.stored_size.get()};
    end_ += piece.count;
    if (end_ > reserved_) reserve_beyond(end_);
    batch.write.emplace(pipeline_, batch.written,
                        engine::TransferConfig{Direction::write, context_.require});
    batch.write->admit(store_);
    batch.write->add(store_, {&piece, 1});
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

  void finish_oldest() {
    PackBatch& batch = batches_.front();
    batch.write->wait();
    const Report written = batch.written.report();
    // A write that bypasses the page cache still sends its partial first and last pages through it.
    // Those pages cut through frames, and a part of a frame has no uncompressed size, so the whole
    // batch counts for the route that took most of it.
    const auto main_route =
        std::ranges::max_element(written.routes, {}, [](auto& e) { return e.second; });
    context_.report_builder.count(main_route->first, batch.plain.bytes.size(),
                                  written.storage_bytes);
    for (const Reason& reason : written.fallbacks) context_.report_builder.fallback(reason);
    batches_.pop_front();
    ++batches_done_;
  }

  const PackSource& source_;
  const codec::Framing& framing_ = source_.framing;
  const Codec codec_;
  storage::Store& store_;
  const WriteContext& context_;
  engine::Pipeline& pipeline_;
  const std::uint64_t buffer_size_;
  const StageDepths depths_;
  const device::StagingMemory ring_;
  std::string index_;  // each encoder writes its own frames' entries
  std::uint64_t end_;
  const std::uint64_t max_size_;
  std::uint64_t reserved_ = 0;
  std::size_t next_frame_ = 0;
  std::size_t batches_done_ = 0;
  std::deque<PackBatch> batches_;
  BlockingPool encoders_;  // last, so that the threads end before the batches are freed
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
