#include "dataset/ring.hpp"

#include <algorithm>

#include "node/system.hpp"

namespace headrace::dataset {

void RingRead::wait() {
  transfer->wait();
  for (const model::ChecksumVerifier& check : checks) check.check_complete();
}

RingReader::RingReader(const Catalog& catalog, const Order& order, const Ring& ring,
                       std::uint64_t first)
    : catalog_(catalog),
      order_(order),
      ring_(ring),
      shards_(std::clamp<std::size_t>(node::descriptors_for(node::Quota::dataset_shards), 4, 4096)),
      first_window_(order.window_begin(first)) {
  // Skip the delivered records of the first window only if they are large. For small records,
  // reading a subset costs more than reading all.
  if (catalog.record_bytes() < catalog.min_read()) return;
  const std::uint64_t end = order.window_end(first);
  is_wanted_.resize(end - first_window_);
  for (std::uint64_t position = first; position < end; ++position)
    is_wanted_[order.windows().source_of(position) - first_window_] = true;
}

bool RingReader::can_open_more_files(std::size_t held) const {
  return catalog_.shards() <= shards_.capacity() ||
         held + max_files_per_read() <= shards_.capacity();
}

bool RingReader::is_wanted(std::uint64_t position) const {
  return position - first_window_ >= is_wanted_.size() || is_wanted_[position - first_window_];
}

// The longest run from `position` whose records are consecutive both in one shard and in the ring,
// and are either all wanted or all skipped.
RingReader::Run RingReader::run_at(std::uint64_t position) const {
  const auto [record, neighbours] = order_.read_at(position);
  Catalog::ShardRange range = catalog_.locate(record);
  range.count = std::min({range.count, neighbours, order_.size() - position,
                          ring_.capacity - position % ring_.capacity});
  if (position - first_window_ < is_wanted_.size()) {
    const std::uint64_t max_count =
        std::min(range.count, first_window_ + is_wanted_.size() - position);
    std::uint64_t alike = 1;
    while (alike < max_count && is_wanted(position + alike) == is_wanted(position)) ++alike;
    range.count = alike;
  }
  return {position, range};
}

std::unique_ptr<RingRead> RingReader::start(std::uint64_t begin, std::uint64_t end,
                                            engine::Pipeline& pipeline,
                                            engine::ReportBuilder& report_builder,
                                            const engine::TransferConfig& transfer_config) {
  auto read = std::make_unique<RingRead>();
  std::vector<Run> runs;
  std::vector<std::size_t> shards;
  for (read->begin = read->end = begin; read->end < end;) {
    Run run = run_at(read->end);
    // Leave a run that does not fit to the next read, because splitting it costs a second request.
    if (run.range.count > end - read->end && !runs.empty()) break;
    run.range.count = std::min(run.range.count, end - read->end);
    if (is_wanted(run.position)) {
      run.file =
          static_cast<std::size_t>(std::ranges::find(shards, run.range.shard) - shards.begin());
      if (run.file == max_files_per_read()) break;
      if (run.file == shards.size()) shards.push_back(run.range.shard);
      runs.push_back(run);
    }
    read->end += run.range.count;
  }
  read->files = shards_.find_or_open(shards, catalog_.is_remote(),
                                     [&](std::size_t shard) { return catalog_.open(shard); });
  read->transfer.emplace(pipeline, report_builder, transfer_config);
  for (const ShardCache::Handle& file : read->files)
    read->transfer->admit(file->store(), file->tensors() ? file->tensors()->frames.get() : nullptr);
  for (const Run& run : runs) add(*read, run);
  return read;
}

// Adds one run to the transfer. Runs are added separately, because adjacent ones may share an
// overlap, a frame or a checksum block.
void RingReader::add(RingRead& read, const Run& run) const {
  const RecordFile& file = *read.files[run.file];
  const std::uint64_t count = run.range.count;
  std::vector<device::Piece> pieces;
  for (std::size_t i = 0; i < catalog_.fields().size(); ++i) {
    const Field& field = catalog_.fields()[i];
    if (field.bytes() == 0) continue;
    const RecordFile::Column& column = file.columns()[i];
    device::Piece piece{.origin = column.extent.offset + run.range.first * field.step_bytes(),
                        .count = (count - 1) * field.step_bytes() + field.bytes()};
    const std::uint64_t slot_end = (run.position % ring_.capacity + count) * field.bytes();
    piece.target = ring_.fields[i].memory.subrange(slot_end - piece.count, piece.count).data;
    if (field.step_bytes() < field.bytes()) read.lasts.push_back(run.position + count - 1);

    pieces.clear();
    if (const auto& tensors = file.tensors(); tensors && tensors->needs_checks()) {
      read.checks.emplace_front(*tensors, column.entry, column.record.name)
          .append(pieces, {&piece, 1});
    } else {
      pieces.push_back(piece);
    }
    read.transfer->add(file.store(), pieces);
  }
}

}  // namespace headrace::dataset
