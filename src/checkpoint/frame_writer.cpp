#include "checkpoint/frame_writer.hpp"

#include <algorithm>
#include <deque>

#include "engine/transfer.hpp"
#include "format/packed/packed.hpp"
#include "storage/memory_store.hpp"
#include "util/reason.hpp"

namespace headrace::checkpoint {
namespace {

// A write that makes a file longer runs alone, so blocks are reserved this far ahead.
constexpr std::uint64_t reserve_step = 128 * MiB;

void add_copy(std::vector<device::Piece>& pieces, std::uint64_t offset,
              std::span<std::byte> bytes) {
  if (!bytes.empty())
    pieces.push_back({.origin = offset, .target = bytes.data(), .count = bytes.size()});
}

}  // namespace

class FrameWriter::Append final : public device::Fence {
 public:
  Append(FrameWriter& writer, std::uint64_t plain_size, std::uint64_t stored_size)
      : writer_(writer), plain_size_(plain_size), stored_size_(stored_size) {}

  /// Takes over the writer's partial block, which then lives as long as this append's writes.
  std::span<std::byte> take_partial_block() {
    return carried_ = std::exchange(writer_.partial_block_, {});
  }

  void write(engine::Pipeline& pipeline, std::span<const device::Piece> pieces,
             std::optional<Route> require) {
    if (pieces.empty()) return;
    engine::Transfer& transfer =
        transfers_.emplace_back(pipeline, report_builder_,
                                engine::TransferConfig{.direction = Direction::write,
                                                       .require = require,
                                                       .is_bulk_write = writer_.block_size_ > 1});
    transfer.admit(writer_.store_);
    transfer.add(writer_.store_, pieces);
  }

  /// Writes the partial block, which ends at `end`. It is in host memory, and so cannot go by DMA.
  void write_partial_block(std::uint64_t end) {
    std::vector<device::Piece> pieces;
    const std::span block = take_partial_block();
    add_copy(pieces, end - block.size(), block);
    const std::optional<Route> require = writer_.context_.require;
    write(writer_.host_, pieces, require == Route::direct ? std::nullopt : require);
  }

  void wait() override {
    for (engine::Transfer& transfer : transfers_) transfer.wait();
    writer_.count(report_builder_.report(), plain_size_, stored_size_);
  }

 private:
  FrameWriter& writer_;
  const std::uint64_t plain_size_;
  const std::uint64_t stored_size_;
  std::vector<std::byte> carried_;
  engine::ReportBuilder report_builder_{engine::ReportBuilder::Clocks::wall_until_idle};
  std::deque<engine::Transfer> transfers_;
};

FrameWriter::FrameWriter(const codec::Framing& framing, storage::Store& store,
                         const WriteContext& context)
    : framing_(framing),
      store_(store),
      context_(context),
      index_(framing.index_size(), '\0'),
      end_(format::packed::packed_header_size(framing)),
      max_size_(end_ + framing.data().size + framing.count() * codec::frame_alignment),
      block_size_(block_size()),
      partial_block_(end_ % block_size_) {
  context.report_builder.add_device(DeviceId(), host_.sizing().threads);
  reserve_beyond(end_);
}

// 1 for a file that goes to a server, or through the page cache as a small one does.
std::uint64_t FrameWriter::block_size() const {
  const bool is_small = max_size_ < host_.sizing().min_large_range();
  const Route route = context_.require.value_or(is_small ? Route::cached : Route::staged);
  const bool bypasses = (route == Route::staged || route == Route::direct) &&
                        store_.remote() == nullptr && !store_.traits().in_memory;
  return bypasses ? std::max(store_.traits().alignment, page_size()) : 1;
}

// Returns the offset of the bytes.
std::uint64_t FrameWriter::advance(std::uint64_t bytes) {
  end_ += bytes;
  if (end_ > reserved_) reserve_beyond(end_);
  return end_ - bytes;
}

// An upload must know at once how large it could become. On tmpfs nothing is reserved, since the
// encoders would be idle while this thread waited for the pages.
void FrameWriter::reserve_beyond(std::uint64_t offset) {
  if (store_.traits().in_memory) return;
  const std::uint64_t end =
      store_.remote() != nullptr ? max_size_ : std::min(max_size_, offset + reserve_step);
  store_.reserve({reserved_, end - reserved_});
  reserved_ = end;
}

std::unique_ptr<device::Fence> FrameWriter::append(std::span<const std::span<std::byte>> on_host,
                                                   std::uint64_t plain_size) {
  std::uint64_t size = 0;
  for (const std::span bytes : on_host) size += bytes.size();
  context_.report_builder.not_direct(packed_reason());
  auto append = std::make_unique<Append>(*this, plain_size, size);
  std::uint64_t at = advance(size);
  const std::uint64_t blocks_end = align_down(end_, block_size_);
  std::vector<device::Piece> pieces;
  if (blocks_end > at) {
    const std::span carried = append->take_partial_block();
    add_copy(pieces, at - carried.size(), carried);
  }
  for (const std::span bytes : on_host) {
    const std::span now = bytes.first(std::clamp(blocks_end, at, at + bytes.size()) - at);
    add_copy(pieces, at, now);
    std::ranges::copy(bytes.subspan(now.size()), std::back_inserter(partial_block_));
    at += bytes.size();
  }
  append->write(host_, pieces, context_.require);
  return append;
}

// The whole blocks are written from the GPU. The two ends join their neighbours in host memory.
std::unique_ptr<device::Fence> FrameWriter::append(engine::Pipeline& gpu,
                                                   std::span<std::byte> on_gpu,
                                                   std::uint64_t plain_size) {
  auto append = std::make_unique<Append>(*this, plain_size, on_gpu.size());
  const std::uint64_t begin = advance(on_gpu.size());
  const std::uint64_t blocks_begin = std::min(align_up(begin, block_size_), end_);
  const std::uint64_t blocks_end = std::max(align_down(end_, block_size_), blocks_begin);
  copy_to_partial_block(gpu, on_gpu.first(blocks_begin - begin));
  if (partial_block_.size() == block_size_) append->write_partial_block(blocks_begin);
  copy_to_partial_block(gpu, on_gpu.subspan(blocks_end - begin));
  std::vector<device::Piece> pieces;
  add_copy(pieces, blocks_begin, on_gpu.subspan(blocks_begin - begin, blocks_end - blocks_begin));
  append->write(gpu, pieces, context_.require);
  return append;
}

void FrameWriter::copy_to_partial_block(engine::Pipeline& gpu, std::span<std::byte> on_gpu) {
  if (on_gpu.empty()) return;
  partial_block_.resize(partial_block_.size() + on_gpu.size());
  storage::MemoryStore store({std::span(partial_block_).last(on_gpu.size())});
  engine::ReportBuilder unreported(engine::ReportBuilder::Clocks::wall_until_idle);
  engine::Transfer transfer(
      gpu, unreported, {.direction = Direction::write, .is_small = true, .reaches_storage = false});
  const device::Piece piece{.target = on_gpu.data(), .count = on_gpu.size()};
  transfer.admit(store);
  transfer.add(store, {&piece, 1}, true);
  transfer.wait();
}

// The frames' bytes are shared among the routes as the written bytes were. An append that wrote
// nothing, since it did not complete a block, counts with the next.
void FrameWriter::count(const Report& written, std::uint64_t plain_size,
                        std::uint64_t stored_size) {
  engine::ReportBuilder& report_builder = context_.report_builder;
  for (const Reason& reason : written.fallbacks) report_builder.fallback(reason);
  for (const Reason& reason : written.not_direct) report_builder.not_direct(reason);
  uncounted_plain_ += plain_size;
  uncounted_stored_ += stored_size;
  std::uint64_t left = written.bytes;
  for (const auto& [route, bytes] : written.routes) {
    const double share = static_cast<double>(bytes) / static_cast<double>(left);
    const auto take = [share](std::uint64_t& rest) {
      const auto taken = static_cast<std::uint64_t>(share * static_cast<double>(rest));
      rest -= taken;
      return taken;
    };
    report_builder.count(route, take(uncounted_plain_), take(uncounted_stored_));
    left -= bytes;
  }
}

std::uint64_t FrameWriter::finish(std::string_view header) {
  if (framing_.count() > 0) {
    partial_block_.resize(align_up(partial_block_.size(), block_size_));
    Append last(*this, 0, 0);
    last.write_partial_block(align_up(end_, block_size_));
    last.wait();
  }
  store_.shorten(end_);
  const std::string start = format::packed::packed_header(framing_, header, std::move(index_));
  store_.write(0, std::as_bytes(std::span(start)));
  return end_;
}

}  // namespace headrace::checkpoint
