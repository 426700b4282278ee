#include "writer.hpp"

#include <algorithm>
#include <climits>
#include <deque>

#include "cutter.hpp"
#include "memory_store.hpp"
#include "new_header.hpp"
#include "objects.hpp"
#include "packer.hpp"
#include "seal.hpp"
#include "transfer.hpp"

namespace headrace {
namespace {

// Each takes two descriptors.
constexpr std::size_t most_open_files = 32;
// Each keeps a part or two in memory until its header is known.
constexpr std::size_t most_open_objects = 8;

class Recorder final : public BlockSums {
 public:
  Recorder(Extent tensor, Checksums& checksums, std::size_t first_sum)
      : BlockSums(tensor, checksums.block_size),
        sums_(std::span(checksums.sums).subspan(first_sum)) {}

 private:
  void on_block(std::uint64_t number, std::uint32_t crc) override { sums_[number] = crc; }

  const std::span<std::uint32_t> sums_;
};

// Wide elements go first, which aligns them all. What shares a transfer lies together, so that few
// blocks of the file are written in parts; an upload keeps such a block, of megabytes, in memory.
NewHeader arrange(NewShard& shard) {
  std::ranges::stable_sort(
      shard.tensors, {}, [is_upload = is_url(shard.path)](const Outgoing* tensor) {
        const int width = static_cast<int>(std::max(8U, bit_width(tensor->info.dtype)));
        // A snapshot leaves an empty tensor on its device, and that must not change the file.
        if (tensor->pieces.empty()) return std::tuple(-width, INT_MIN, false);
        return std::tuple(-width, tensor->device.ordinal(), is_upload && tensor->is_source);
      });
  std::vector<TensorInfo> infos;
  infos.reserve(shard.tensors.size());
  for (const Outgoing* tensor : shard.tensors) infos.push_back(tensor->info);
  return NewHeader(infos, shard.metadata);
}

class OpenShard {
 public:
  OpenShard(NewShard& shard, const Runtime& runtime)
      : shard_(shard), header_(arrange(shard)), store_(runtime.open(shard.path, Opening::draft)) {}

  Store& store() const { return *store_; }
  void reserve() { store_->reserve({0, header_.file_size()}); }

  Framing framing() const {
    const auto& entries = header_.entries();
    Framing framing(entries.empty() ? header_.file_size() : entries[0].offset);
    for (const Outgoing* tensor : shard_.tensors) framing.add(tensor->info);
    return framing;
  }

  /// Of the tensors that are the caller's own memory, of the others, or of all; by their device's
  /// ordinal.
  std::map<int, std::vector<Piece>> take_pieces(std::optional<bool> of_sources) {
    std::map<int, std::vector<Piece>> pieces;
    for (std::size_t i = 0; i < shard_.tensors.size(); ++i) {
      const Outgoing& tensor = *shard_.tensors[i];
      if (tensor.is_source != of_sources.value_or(tensor.is_source) || tensor.pieces.empty())
        continue;
      const auto [offset, first_sum] = header_.entries()[i];
      Recorder& recorder = recorders_.emplace_back(Extent{offset, tensor.info.bytes()},
                                                   header_.checksums(), first_sum);
      for (Piece piece : tensor.pieces) {
        piece.origin += offset;
        piece.sums = &recorder;
        pieces[tensor.device.ordinal()].push_back(std::move(piece));
      }
    }
    return pieces;
  }

  /// Once all the tensors have been read.
  std::string sealed_header() {
    for (const Recorder& recorder : recorders_) recorder.check_settled();
    std::string text = header_.text();
    shard_.digest = seal(text);
    return text;
  }

 private:
  NewShard& shard_;
  NewHeader header_;
  const std::unique_ptr<Store> store_;
  std::deque<Recorder> recorders_;
};

void write_tensors(std::deque<OpenShard>& files, bool of_sources, const WriteContext& context) {
  std::map<int, Transfer> transfers;
  const Terms terms{Direction::write, context.require, context.stream};
  for (OpenShard& file : files) {
    for (const auto& [ordinal, pieces] : file.take_pieces(of_sources)) {
      Pipeline& pipeline = context.runtime.pipeline(DeviceId::from_ordinal(ordinal));
      Transfer& transfer =
          transfers.try_emplace(ordinal, pipeline, context.tally, terms).first->second;
      transfer.admit(file.store());
      transfer.add(file.store(), pieces);
    }
  }
  for (auto& [ordinal, transfer] : transfers) transfer.wait(context.poll);
}

void write_plain(std::deque<OpenShard>& files, bool are_last, const WriteContext& context) {
  for (OpenShard& file : files) file.reserve();
  // The caller may be waiting for these.
  write_tensors(files, true, context);
  if (are_last && context.sources_read) context.sources_read();
  write_tensors(files, false, context);
}

// The packer's buffers are written to as the file would be, so tensors come from anywhere.
void pack_tensors(OpenShard& file, Codec codec, const WriteContext& context) {
  const auto pieces = file.take_pieces(std::nullopt);
  std::map<Pipeline*, Cutter> cutters;
  for (const auto& [ordinal, its_pieces] : pieces) {
    Pipeline& pipeline = context.runtime.pipeline(DeviceId::from_ordinal(ordinal));
    cutters.try_emplace(&pipeline, its_pieces, UINT64_MAX, pipeline.sizing().slot_size);
  }
  Tally gathered;
  const Terms terms{Direction::write, Route::cached, context.stream, false, false, false};
  const auto start_part = [&](const Landing& part, Intake& intake) {
    intake.store = std::make_unique<MemoryStore>(part);
    for (auto& [pipeline, cutter] : cutters) {
      std::vector<Piece> taken;
      cutter.take(taken, part.offset, part.offset + part.bytes.size());
      if (taken.empty()) continue;
      Transfer& transfer = intake.transfers.emplace_back(*pipeline, gathered, terms);
      transfer.admit(*intake.store);
      transfer.add(*intake.store, taken);
    }
  };
  write_packed({file.framing(), start_part, [&] { return file.sealed_header(); }}, codec,
               file.store(), context);
  for (const Reason& reason : gathered.report().fallbacks) context.tally.fallback(reason);
}

}  // namespace

void write_shards(std::span<NewShard> shards, const WriteContext& context) {
  while (!shards.empty()) {
    std::deque<OpenShard> files;
    const bool are_remote = is_url(shards.front().path);
    const std::size_t most = are_remote ? most_open_objects : most_open_files;
    for (; !shards.empty() && files.size() < most; shards = shards.subspan(1)) {
      files.emplace_back(shards.front(), context.runtime);
    }
    if (context.codec) {
      for (OpenShard& file : files) pack_tensors(file, *context.codec, context);
      if (shards.empty() && context.sources_read) context.sources_read();
    } else {
      write_plain(files, shards.empty(), context);
    }
    for_each_file(are_remote, files.size(), [&](std::size_t i) {
      if (!context.codec) {
        const std::string text = files[i].sealed_header();
        files[i].store().write(0, std::as_bytes(std::span(text)));
      }
      files[i].store().sync();
      PollScope::poll();
    });
  }
}

}  // namespace headrace
