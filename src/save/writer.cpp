#include "writer.hpp"

#include <algorithm>
#include <deque>

#include "new_header.hpp"
#include "objects.hpp"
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
      : shard_(shard), header_(arrange(shard)), store_(runtime.open(shard.path, Opening::draft)) {
    store_->reserve({0, header_.file_size()});
  }

  Store& store() const { return *store_; }

  /// Of the tensors that are the caller's own memory, or of the others; by their device's ordinal.
  std::map<int, std::vector<Piece>> take_pieces(bool of_sources) {
    std::map<int, std::vector<Piece>> pieces;
    for (std::size_t i = 0; i < shard_.tensors.size(); ++i) {
      const Outgoing& tensor = *shard_.tensors[i];
      if (tensor.is_source != of_sources || tensor.pieces.empty()) continue;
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

  void finish() {
    for (const Recorder& recorder : recorders_) recorder.check_settled();
    std::string text = header_.text();
    shard_.digest = seal(text);
    store_->write(0, std::as_bytes(std::span(text)));
    store_->sync();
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

}  // namespace

void write_shards(std::span<NewShard> shards, const WriteContext& context) {
  while (!shards.empty()) {
    std::deque<OpenShard> files;
    const bool are_remote = is_url(shards.front().path);
    const std::size_t most = are_remote ? most_open_objects : most_open_files;
    for (; !shards.empty() && files.size() < most; shards = shards.subspan(1)) {
      files.emplace_back(shards.front(), context.runtime);
    }
    // The caller may be waiting for these.
    write_tensors(files, true, context);
    if (shards.empty() && context.sources_read) context.sources_read();
    write_tensors(files, false, context);
    for_each_file(are_remote, files.size(), [&](std::size_t i) {
      files[i].finish();
      PollScope::poll();
    });
  }
}

}  // namespace headrace
