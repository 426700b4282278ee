#include "checkpoint/writer.hpp"

#include <algorithm>
#include <climits>
#include <deque>

#include "checkpoint/packer.hpp"
#include "engine/piece_iterator.hpp"
#include "engine/transfer.hpp"
#include "format/digest.hpp"
#include "format/safetensors/new_header.hpp"
#include "storage/memory_store.hpp"
#include "util/cancel.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"
#include "util/reason.hpp"

namespace headrace::checkpoint {
namespace {

// An open file takes two descriptors.
constexpr std::size_t max_open_shards = 32;
// An upload keeps a part or two in memory until its header is known.
constexpr std::size_t max_open_uploads = 8;

using Choice = std::function<bool(const SaveTensor&)>;

// Stores the checksums of one tensor's blocks as they are computed.
class ChecksumRecorder final : public device::BlockSums {
 public:
  ChecksumRecorder(Extent tensor, format::Checksums& checksums, std::size_t first_sum)
      : device::BlockSums(tensor, checksums.block_size),
        sums_(std::span(checksums.sums).subspan(first_sum)) {}

 private:
  void on_block(std::uint64_t number, std::uint32_t crc) override { sums_[number] = crc; }

  const std::span<std::uint32_t> sums_;
};

// Sorts a shard's tensors into file order. Wider elements go first, which aligns all of them.
// Tensors that share a transfer are adjacent, so that few blocks of the file are written by two
// transfers. An upload keeps such a block, of several megabytes, in memory.
void sort_shard(NewShard& shard) {
  std::ranges::stable_sort(
      shard.tensors, {}, [is_upload = shard.location.is_remote()](const SaveTensor* tensor) {
        const int width = static_cast<int>(std::max(8U, bit_width(tensor->info.dtype)));
        // A snapshot leaves an empty tensor on its device, and that must not change the file.
        if (tensor->info.bytes() == 0) return std::tuple(-width, INT_MIN, false);
        return std::tuple(-width, tensor->device.ordinal(), is_upload && tensor->is_source);
      });
}

format::safetensors::NewHeader lay_out_shard(NewShard& shard) {
  if (!shard.is_bare) sort_shard(shard);
  std::vector<TensorInfo> infos;
  infos.reserve(shard.tensors.size());
  for (const SaveTensor* tensor : shard.tensors) infos.push_back(tensor->info);
  return format::safetensors::NewHeader(infos, shard.metadata, shard.is_bare);
}

class ShardWriter {
 public:
  ShardWriter(NewShard& shard, const Runtime& runtime)
      : shard_(shard),
        header_(lay_out_shard(shard)),
        store_(shard.allocate ? std::make_unique<storage::MemoryStore>(
                                    device::BufferView{shard.allocate(header_.file_size())})
                              : runtime.open(shard.location, storage::Opening::write_once)) {}

  storage::Store& store() const { return *store_; }
  void reserve() { store_->reserve({0, header_.file_size()}); }

  codec::Framing framing(Codec codec) const {
    const auto& entries = header_.entries();
    codec::Framing framing(codec, entries.empty() ? header_.file_size() : entries[0].offset);
    for (const SaveTensor* tensor : shard_.tensors) framing.add(tensor->info);
    return framing;
  }

  /// The pieces of the chosen tensors, by their device's ordinal. Each tensor may be taken once.
  std::map<int, std::vector<device::Piece>> take_pieces(const Choice& is_chosen) {
    std::map<int, std::vector<device::Piece>> pieces;
    for (std::size_t i = 0; i < shard_.tensors.size(); ++i) {
      const SaveTensor& tensor = *shard_.tensors[i];
      if (tensor.pieces.empty() || !is_chosen(tensor)) continue;
      ChecksumRecorder& recorder = add_recorder(i);
      for (device::Piece piece : tensor.pieces) {
        piece.origin += header_.entries()[i].offset;
        piece.sums = &recorder;
        pieces[tensor.device.ordinal()].push_back(std::move(piece));
      }
    }
    return pieces;
  }

  /// PackSource::encoded. The frames' checksums become the header's.
  std::vector<const EncodedFrame*> take_encoded(const codec::Framing& framing) {
    std::vector<const EncodedFrame*> by_frame;
    for (std::size_t i = 0; i < shard_.tensors.size(); ++i) {
      const SaveTensor& tensor = *shard_.tensors[i];
      if (tensor.encoded.empty()) continue;
      by_frame.resize(framing.count());
      ChecksumRecorder& recorder = add_recorder(i);
      std::size_t frame = framing.frame_at(header_.entries()[i].offset);
      for (const EncodedFrame& each : tensor.encoded) {
        const Extent plain = framing.layout(frame).plain;
        // Finishing a CRC a second time gives back its remainder.
        recorder.add(plain, crc_finish(each.plain_crc, plain.size));
        by_frame[frame++] = &each;
      }
    }
    return by_frame;
  }

  /// Writes all the tensors from the context's feed, in place of `take_pieces`.
  void write_from_feed(const WriteContext& context) {
    for (std::size_t i = 0; i < shard_.tensors.size(); ++i) add_recorder(i);
    std::vector<FedBytes> batch;
    std::optional<engine::Transfer> transfer;
    context.feed(shard_.tensors, [&](std::vector<FedBytes> next) {
      if (transfer) transfer->wait();
      batch = std::move(next);
      std::vector<device::Piece> pieces;
      pieces.reserve(batch.size());
      for (const auto& [tensor, offset, memory] : batch) {
        pieces.push_back({.origin = header_.entries()[tensor].offset + offset,
                          .target = memory.data,
                          .count = memory.size,
                          .sums = &recorders_[tensor]});
      }
      transfer.emplace(context.runtime.pipeline(DeviceId()), context.report_builder,
                       engine::TransferConfig{Direction::write, context.require});
      transfer->admit(*store_);
      transfer->add(*store_, pieces);
    });
    if (transfer) transfer->wait();
  }

  /// The header with its checksums and digest. All the tensors must have been read.
  std::string final_header() {
    for (const ChecksumRecorder& recorder : recorders_) recorder.check_complete();
    std::string text = header_.text();
    if (!shard_.is_bare) shard_.digest = format::write_digest(text);
    return text;
  }

 private:
  ChecksumRecorder& add_recorder(std::size_t tensor) {
    const auto [offset, first_sum] = header_.entries()[tensor];
    return recorders_.emplace_back(Extent{offset, shard_.tensors[tensor]->info.bytes()},
                                   header_.checksums(), first_sum);
  }

  NewShard& shard_;
  format::safetensors::NewHeader header_;
  const std::unique_ptr<storage::Store> store_;
  std::deque<ChecksumRecorder> recorders_;
};

// Waits for a stage of the snapshot, and returns the first that has not passed; SIZE_MAX if all
// have. The wait cannot be cancelled, as the save cannot end before the copies do.
std::size_t wait_for_stage(std::size_t stage, const WriteContext& context) {
  for (const std::size_t first = stage; stage < context.stages.size(); ++stage) {
    const std::shared_future<void>& passed = context.stages[stage];
    if (stage > first && passed.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
      return stage;
    passed.get();
  }
  return SIZE_MAX;
}

void write_plain(std::deque<ShardWriter>& files, bool are_last, const WriteContext& context) {
  for (ShardWriter& file : files) file.reserve();
  if (context.feed) {
    for (ShardWriter& file : files) file.write_from_feed(context);
    return;
  }
  std::map<int, engine::Transfer> transfers;
  const engine::TransferConfig config{Direction::write, context.require, context.stream};
  const auto start = [&](const Choice& is_chosen) {
    for (ShardWriter& file : files) {
      for (const auto& [ordinal, pieces] : file.take_pieces(is_chosen)) {
        engine::Pipeline& pipeline = context.runtime.pipeline(DeviceId::from_ordinal(ordinal));
        engine::Transfer& transfer =
            transfers.try_emplace(ordinal, pipeline, context.report_builder, config).first->second;
        transfer.admit(file.store());
        transfer.add(file.store(), pieces);
      }
    }
  };
  const auto finish = [&] {
    for (auto& [ordinal, transfer] : transfers) transfer.wait();
    transfers.clear();
  };
  // The caller's own memory goes first, since the caller may be waiting to reuse it.
  start(&SaveTensor::is_source);
  finish();
  if (are_last && context.on_sources_read) context.on_sources_read();
  for (std::size_t first = 0; first != SIZE_MAX;) {
    const std::size_t end = wait_for_stage(first, context);
    start([&](const SaveTensor& tensor) {
      return !tensor.is_source && first <= tensor.stage && tensor.stage < end;
    });
    first = end;
  }
  finish();
}

// Appends the frames that lie whole within runs of neighbouring pieces.
void add_gpu_frames(std::vector<GpuFrames>& all, GpuFrames run,
                    std::span<const device::Piece> pieces, const codec::Framing& framing) {
  for (auto piece = pieces.begin(); piece != pieces.end();) {
    const std::uint64_t begin = piece->begin();
    std::uint64_t end = begin;
    for (; piece != pieces.end() && piece->begin() == end; ++piece) end = piece->end();
    run.first = framing.frame_at(begin);
    if (framing.layout(run.first).plain.offset < begin) ++run.first;
    run.end = end == framing.data().end() ? framing.count() : framing.frame_at(end);
    if (run.first < run.end) all.push_back(run);
  }
}

// For the CPU to encode them, tensors are written into the packer's buffers as they would be into a
// file, so they may have any device and any strides.
void pack_tensors(ShardWriter& file, Codec codec, const WriteContext& context) {
  const auto pieces = file.take_pieces([](const SaveTensor&) { return true; });
  PackSource source{.framing = file.framing(codec), .header = [&] { return file.final_header(); }};
  source.encoded = file.take_encoded(source.framing);
  std::map<engine::Pipeline*, engine::PieceIterator> iterators;
  for (const auto& [ordinal, on_device] : pieces) {
    engine::Pipeline& pipeline = context.runtime.pipeline(DeviceId::from_ordinal(ordinal));
    engine::PieceIterator& iterator =
        iterators.try_emplace(&pipeline, on_device, UINT64_MAX, pipeline.sizing().slot_size)
            .first->second;
    if (codec == Codec::ans && pipeline.codec_scratch().is_enabled())
      add_gpu_frames(source.on_gpus, {0, 0, &pipeline, &iterator}, on_device, source.framing);
  }
  std::ranges::sort(source.on_gpus, {}, &GpuFrames::first);
  engine::ReportBuilder gathered;
  const engine::TransferConfig config{.direction = Direction::write,
                                      .require = Route::cached,
                                      .stream = context.stream,
                                      .reaches_storage = false};
  source.start_read = [&](const device::BufferView& buffer, engine::RingBatch& batch) {
    batch.own_store = std::make_unique<storage::MemoryStore>(buffer);
    for (auto& [pipeline, iterator] : iterators) {
      std::vector<device::Piece> taken;
      iterator.take(taken, buffer.offset, buffer.offset + buffer.bytes.size());
      if (!taken.empty()) batch.start(*pipeline, gathered, config, *batch.own_store, taken);
    }
  };
  write_packed(source, file.store(), context);
  for (const Reason& reason : gathered.report().fallbacks) context.report_builder.fallback(reason);
}

void check_encoded(std::span<const NewShard> shards, std::optional<Codec> codec) {
  const auto is_encoded = [](const SaveTensor* tensor) { return !tensor->encoded.empty(); };
  for (const NewShard& shard : shards) {
    if (codec != Codec::ans && std::ranges::any_of(shard.tensors, is_encoded))
      fail(ErrorKind::argument,
           "the state was staged with the codec ans, and needs that to be saved");
  }
}

}  // namespace

void write_shards(std::span<NewShard> shards, const WriteContext& context) {
  check_encoded(shards, context.codec);
  while (!shards.empty()) {
    std::deque<ShardWriter> files;
    const bool are_remote = shards.front().location.is_remote();
    // A packer takes a file's tensors in order, and an upload keeps partly written parts in memory.
    if (are_remote || context.codec) {
      for (const std::shared_future<void>& stage : context.stages) stage.get();
    }
    const std::size_t max_open = are_remote ? max_open_uploads : max_open_shards;
    for (; !shards.empty() && files.size() < max_open; shards = shards.subspan(1)) {
      files.emplace_back(shards.front(), context.runtime);
    }
    if (context.codec) {
      for (ShardWriter& file : files) pack_tensors(file, *context.codec, context);
      if (shards.empty() && context.on_sources_read) context.on_sources_read();
    } else {
      write_plain(files, shards.empty(), context);
    }
    storage::for_each_file(are_remote, files.size(), [&](std::size_t i) {
      if (!context.codec) {
        const std::string text = files[i].final_header();
        files[i].store().write(0, std::as_bytes(std::span(text)));
      }
      files[i].store().sync();
      check_cancelled();
    });
  }
}

}  // namespace headrace::checkpoint
