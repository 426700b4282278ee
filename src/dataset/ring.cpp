#include "dataset/ring.hpp"

#include <algorithm>

#include "node/system.hpp"

namespace headrace::dataset {

RingReader::RingReader(const Catalog& catalog, const Order& order, const Ring& ring,
                       std::uint64_t first)
    : catalog_(catalog),
      order_(order),
      ring_(ring),
      share_(std::make_shared<RankShare>(catalog, order, order.window_begin(first))),
      shards_(std::clamp<std::size_t>(node::descriptors_for(node::Quota::dataset_shards), 4, 4096)),
      file_of_shard_(catalog.shards()),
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
  return can_open_all() || held + max_files_per_read() <= shards_.capacity();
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

// Extends the read towards `end`, and returns its wanted runs.
std::vector<RingReader::Run> RingReader::plan(RingRead& read, std::uint64_t end) const {
  constexpr std::size_t max_runs = 1U << 15U;
  const Field& first_field = catalog_.fields()[0];
  const bool has_lasts = first_field.step_bytes() < first_field.bytes();
  std::vector<Run> runs;
  if (order_.is_scattered()) {
    const std::size_t count = std::min(max_runs, end - read.end);
    runs.reserve(count);
    for (const std::uint64_t record : order_.records_at(read.end, count)) {
      const Catalog::ShardRange range = catalog_.locate(record);
      if (is_wanted(read.end)) runs.push_back({read.end, {range.shard, range.first, 1}});
      ++read.end;
    }
    return runs;
  }
  while (read.end < end && runs.size() < max_runs) {
    Run run = run_at(read.end);
    // Leave a run that does not fit to the next read, because splitting it costs a second request.
    if (run.range.count > end - read.end && !runs.empty()) break;
    run.range.count = std::min(run.range.count, end - read.end);
    read.end += run.range.count;
    if (!is_wanted(run.position)) continue;
    runs.push_back(run);
    if (has_lasts) read.lasts.push_back(read.end - 1);
  }
  return runs;
}

// Opens the files of as many of the runs as one read may, and returns the number of those runs.
std::size_t RingReader::open_files(RingRead& read, std::span<Run> runs) {
  std::vector<std::size_t> shards;
  std::size_t count = 0;
  for (Run& run : runs) {
    std::size_t& file = file_of_shard_[run.range.shard];
    if (file >= shards.size() || shards[file] != run.range.shard) file = shards.size();
    run.file = file;
    if (run.file == max_files_per_read()) break;
    if (run.file == shards.size()) shards.push_back(run.range.shard);
    ++count;
  }
  read.files.clear();
  read.files = shards_.find_or_open(shards, catalog_.is_remote(), [&](std::size_t shard) {
    auto file = catalog_.open(shard);
    share_->announce(shard, *file);
    return file;
  });
  return count;
}

std::unique_ptr<RingRead> RingReader::start(std::uint64_t begin, std::uint64_t end,
                                            engine::Pipeline& pipeline,
                                            engine::ReportBuilder& report_builder,
                                            const engine::TransferConfig& transfer_config) {
  auto read = std::make_unique<RingRead>();
  read->begin = read->end = begin;
  std::vector<Run> all = plan(*read, end);
  // If descriptors are scarce, the runs go in groups of files, so that each file is opened once.
  if (!can_open_all())
    std::ranges::stable_sort(all, {}, [](const Run& run) { return run.range.shard; });
  for (std::span rest(all);;) {
    const std::span runs = rest.first(open_files(*read, rest));
    read->transfer.emplace(pipeline, report_builder, transfer_config);
    for (const ShardCache::Handle& file : read->files)
      read->transfer->admit(file->columns()[0].stored);
    for (std::size_t i = 0; i < catalog_.fields().size(); ++i) add_field(*read, runs, i);
    storage::for_each_file(
        catalog_.is_remote(), ring_.documents.empty() ? 0 : runs.size(),
        [&](std::size_t i) { find_documents(*read->files[runs[i].file], runs[i]); });
    rest = rest.subspan(runs.size());
    if (rest.empty()) return read;
    read->transfer->wait();
    read->transfer.reset();
  }
}

void RingReader::add_field(RingRead& read, std::span<const Run> runs, std::size_t field) const {
  const std::uint64_t bytes = catalog_.fields()[field].bytes();
  const std::uint64_t step = catalog_.fields()[field].step_bytes();
  if (bytes == 0) return;
  const auto piece_of = [&](const Run& run) {
    const std::uint64_t size = (run.range.count - 1) * step + bytes;
    const std::uint64_t end = (run.position % ring_.capacity + run.range.count) * bytes;
    return device::Piece{
        .origin = read.files[run.file]->columns()[field].extent.offset + run.range.first * step,
        .target = ring_.fields[field].memory.data + (end - size),
        .count = size};
  };

  table::RunList list;
  list.reserve(runs.size());
  std::vector<device::Piece> in_order;
  for (const Run& run : runs) {
    const device::Piece piece = piece_of(run);
    if (in_order.empty() || in_order.back().target + in_order.back().count != piece.target)
      in_order.push_back({list.bytes(), piece.target});
    in_order.back().count += piece.count;
    list.append(read.files[run.file]->columns()[field].stored, {piece.origin, piece.count});
  }
  if (read.transfer->suits_in_order(list))
    return read.transfer->add_in_order(std::move(list), in_order);

  std::vector<std::vector<device::Piece>> by_file(read.files.size());
  for (const Run& run : runs) by_file[run.file].push_back(piece_of(run));
  for (std::size_t i = 0; i < by_file.size(); ++i)
    read.transfer->add(read.files[i]->columns()[field].stored, std::move(by_file[i]));
}

void RingReader::find_documents(const RecordFile& file, const Run& run) const {
  check_cancelled();
  const std::uint64_t length = catalog_.fields()[0].gather.elements;
  const std::uint64_t step = catalog_.fields()[0].gather.step;
  const std::vector<std::uint64_t> starts =
      file.find_documents(run.range.first * step, (run.range.count - 1) * step + length);
  for (std::uint64_t i = 0; i < run.range.count; ++i) {
    const std::uint64_t first = (run.range.first + i) * step;
    std::vector<std::uint32_t>& own = ring_.documents[(run.position + i) % ring_.capacity];
    own.clear();
    for (auto start = std::ranges::upper_bound(starts, first);
         start != starts.end() && *start < first + length; ++start)
      own.push_back(static_cast<std::uint32_t>(*start - first));
  }
}

}  // namespace headrace::dataset
