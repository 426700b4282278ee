#include "ring.hpp"

#include <algorithm>

namespace headrace {

void RingRead::wait() {
  transfer->wait(nullptr);
  for (const Check& check : checks) check.check_settled();
}

RingReader::RingReader(const Catalog& catalog, const Order& order, const Ring& ring,
                       std::uint64_t first)
    : catalog_(catalog),
      order_(order),
      ring_(ring),
      shards_(catalog),
      first_window_(order.window_begin(first)) {
  // Among smaller records, reading only some takes more than reading all.
  if (catalog.record_bytes() < catalog.least_read()) return;
  const std::uint64_t end = order.window_end(first);
  is_wanted_.resize(end - first_window_);
  for (std::uint64_t position = first; position < end; ++position)
    is_wanted_[order.windows().source_of(position) - first_window_] = true;
}

bool RingReader::has_files_to_spare(std::size_t held) const {
  return catalog_.shards() <= shards_.capacity() ||
         held + most_files_of_a_read() <= shards_.capacity();
}

bool RingReader::is_wanted(std::uint64_t position) const {
  return position - first_window_ >= is_wanted_.size() || is_wanted_[position - first_window_];
}

// Its records are neighbours in one shard and in the ring, and all are wanted or none is.
RingReader::Run RingReader::run_at(std::uint64_t position) const {
  const auto [record, neighbours] = order_.read_at(position);
  Catalog::Place place = catalog_.locate(record);
  place.count = std::min({place.count, neighbours, order_.size() - position,
                          ring_.capacity - position % ring_.capacity});
  if (position - first_window_ < is_wanted_.size()) {
    const std::uint64_t most = std::min(place.count, first_window_ + is_wanted_.size() - position);
    std::uint64_t alike = 1;
    while (alike < most && is_wanted(position + alike) == is_wanted(position)) ++alike;
    place.count = alike;
  }
  return {position, place};
}

std::unique_ptr<RingRead> RingReader::start(std::uint64_t begin, std::uint64_t end,
                                            Pipeline& pipeline, Tally& tally, const Terms& terms) {
  auto read = std::make_unique<RingRead>();
  std::vector<Run> runs;
  std::vector<std::size_t> shards;
  for (read->begin = read->end = begin; read->end < end;) {
    Run run = run_at(read->end);
    // A run that is cut in two takes two requests.
    if (run.place.count > end - read->end && !runs.empty()) break;
    run.place.count = std::min(run.place.count, end - read->end);
    if (is_wanted(run.position)) {
      run.file =
          static_cast<std::size_t>(std::ranges::find(shards, run.place.shard) - shards.begin());
      if (run.file == most_files_of_a_read()) break;
      if (run.file == shards.size()) shards.push_back(run.place.shard);
      runs.push_back(run);
    }
    read->end += run.place.count;
  }
  read->files = shards_.open(shards);
  read->transfer.emplace(pipeline, tally, terms);
  for (const OpenShards::File& file : read->files)
    read->transfer->admit(file->store(), file->tensors() ? file->tensors()->frames.get() : nullptr);
  for (const Run& run : runs) add(*read, run);
  return read;
}

// Each run is added alone, since neighbours may share an overlap, a frame or a checksum's block.
void RingReader::add(RingRead& read, const Run& run) const {
  const RecordFile& file = *read.files[run.file];
  const std::uint64_t count = run.place.count;
  std::vector<Piece> pieces;
  for (std::size_t i = 0; i < catalog_.fields().size(); ++i) {
    const Field& field = catalog_.fields()[i];
    if (field.bytes() == 0) continue;
    const RecordFile::Column& column = file.columns()[i];
    Piece piece{.origin = column.extent.offset + run.place.first * field.step_bytes(),
                .count = (count - 1) * field.step_bytes() + field.bytes()};
    const std::uint64_t room_end = (run.position % ring_.capacity + count) * field.bytes();
    piece.target = ring_.fields[i].memory.subrange(room_end - piece.count, piece.count).data;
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

}  // namespace headrace
