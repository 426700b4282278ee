// The blocking jobs: load, load_into and verify.
#include "model/jobs.hpp"

#include <algorithm>
#include <deque>
#include <list>

#include "engine/strides.hpp"
#include "model/matching.hpp"
#include "model/tensor_read.hpp"
#include "storage/cache/node_cache.hpp"

namespace headrace::model {
namespace {

Report match_and_fill(const ReadContext& context, const std::map<std::string, Tensor>& targets,
                      AllowedMismatch allowed) {
  Stream stream = context.options.stream;
  Matching matching = match_targets(context.model, targets, context.options, allowed);
  engine::check_one_stream(matching.by_device, stream, "targets");

  std::list<TensorRead> reads;
  std::uint64_t total = 0;
  for (auto& [ordinal, each] : matching.by_device) {
    total += each.selection.bytes();
    reads.emplace_back(context, std::move(each.selection), ReadDestination{each.device, stream});
  }
  const auto scope = progress_scope(context, total);
  auto next = reads.begin();
  for (auto& [ordinal, each] : matching.by_device) next++->start(std::move(each.targets));
  for (TensorRead& read : reads) read.wait();

  Report report = context.report_builder.report();
  report.storage_bytes += matching.compared_bytes;
  report.missing = std::move(matching.missing);
  report.unexpected = std::move(matching.unexpected);
  return report;
}

// Whole checksum blocks of one stored tensor.
struct EntryRange {
  const Shard* shard = nullptr;
  std::size_t entry = 0;
  Extent extent;
};

// The blocks of a place from the subtensor's first row there to its last.
EntryRange rows_in(const ModelReader::Place* place, const Subtensor* subtensor) {
  const Shard& shard = place->shard();
  const Shard::Entry& entry = shard.entries[place->entry];
  const auto [offset, size] = entry.extent;
  if (subtensor->ranges.empty() || size == 0 || !shard.checksums || bit_width(entry.info.dtype) < 8)
    return {&shard, place->entry, entry.extent};
  const IndexRange rows = subtensor->ranges[0];
  const std::uint64_t corner = place->box == nullptr ? 0 : place->box->corner[0];
  const auto offset_of = [&](std::uint64_t row) {
    return (std::clamp(row, corner, corner + entry.info.shape[0]) - corner) *
           (size / entry.info.shape[0]);
  };
  const std::uint64_t block = shard.checksums->block_size;
  const std::uint64_t begin = align_down(offset_of(rows.start), block);
  const std::uint64_t end = align_up(offset_of(rows.start + rows.count * rows.step), block);
  return {&shard, place->entry, {offset + begin, std::min(size, end) - begin}};
}

// Decoding takes most of the time of checking a packed file, and a GPU does it far faster.
DeviceId device_to_verify_on(std::span<const EntryRange> ranges, const LoadOptions& options) {
  const bool gpu_decodes = std::ranges::all_of(ranges, [](const EntryRange& range) {
    return range.shard->frames && range.shard->frames->codec() == Codec::ans;
  });
  return gpu_decodes ? options.device.value_or(DeviceId()) : DeviceId();
}

Report verify_ranges(const ModelReader& model, const LoadOptions& options, bool precedes_load,
                     std::span<const EntryRange> ranges) {
  engine::ReportBuilder report_builder;
  model.describe(report_builder);
  std::deque<ChecksumVerifier> verifiers;
  PiecesByShard pieces;
  std::uint64_t total = 0;
  for (const auto& [shard, entry, extent] : ranges) {
    if (extent.size == 0) continue;
    device::Piece& piece = pieces.of(*shard).emplace_back(
        device::Piece{.origin = extent.offset, .count = extent.size});
    if (shard->checksums)
      piece.sums = &verifiers.emplace_back(*shard, entry, shard->entries[entry].info.name);
    total += extent.size;
  }
  const auto scope = progress_scope({model, options, report_builder}, total);
  engine::TransferConfig config{.only_checks = true, .expected_bytes = total};
  if (!precedes_load) {
    config.require = options.require;
    config.cache_footprint = [&] { return cache_footprint(model); };
  } else if (options.require != Route::staged && options.require != Route::direct) {
    config.fills_cache = true;
    // Each rank on the node may be restoring files of its own.
    config.cache_footprint = [&] { return total * node::ranks_on_node(); };
  }
  const DeviceId device = precedes_load ? device_to_verify_on(ranges, options) : DeviceId();
  engine::Transfer transfer(model.runtime().pipeline(device), report_builder, config);
  for (const Shard* shard : pieces.shards()) transfer.admit(*shard->store, shard->frames.get());
  pieces.start(transfer);
  transfer.wait();
  for (const ChecksumVerifier& verifier : verifiers) verifier.check_complete();
  return report_builder.report();
}

}  // namespace

Loaded load_tensors(const ModelReader& model, const LoadOptions& options) {
  check_cast_target(options.dtype);
  const ReadContext context{model, options, model.report_builder()};
  ReadDestination destination = destination_of(options);
  TensorRead read(context,
                  select_tensors(model, NameFilter(model, options), options, options.dtype),
                  std::move(destination));
  read.check_room();
  const auto scope = progress_scope(context, read.selection().bytes());
  read.start();
  // A GGUF file's tokenizer takes a while to become text, so that happens while the bytes move.
  Loaded loaded{.metadata = model.metadata().value_or(Metadata())};
  read.wait();

  const auto& results = read.selection().results;
  for (std::size_t i = 0; i < results.size(); ++i)
    loaded.tensors.emplace_hint(loaded.tensors.end(), results[i].name, read.take(i));
  loaded.report = model.report();
  return loaded;
}

Report fill_targets(const ModelReader& model, const std::map<std::string, Tensor>& targets,
                    const LoadOptions& options) {
  engine::ReportBuilder report_builder;
  model.describe(report_builder);
  return match_and_fill({model, options, report_builder}, targets, AllowedMismatch::unexpected);
}

Report verify_model(const ModelReader& model, const LoadOptions& options, bool precedes_load,
                    std::pair<std::size_t, std::size_t> entries) {
  std::vector<EntryRange> ranges;
  for (const Shard* shard : model.shards()) {
    for (std::size_t i = entries.first; i < std::min(entries.second, shard->entries.size()); ++i)
      ranges.push_back({shard, i, shard->entries[i].extent});
  }
  return verify_ranges(model, options, precedes_load, ranges);
}

Report verify_selected(const ModelReader& model, const LoadOptions& options) {
  const Selection selection =
      select_tensors(model, NameFilter(model, options), options, std::nullopt);
  std::vector<const ModelReader::Place*> places;
  std::vector<const Subtensor*> wanted;  // one for each place
  for (const Subtensor& subtensor : selection.subtensors) {
    for (const ModelReader::Place& place : model.places(subtensor.tensor)) {
      if (!overlaps(subtensor, place)) continue;
      places.push_back(&place);
      wanted.push_back(&subtensor);
    }
  }
  model.open(places);
  std::vector<EntryRange> ranges(places.size());
  std::ranges::transform(places, wanted, ranges.begin(), rows_in);
  return verify_ranges(model, options, true, ranges);
}

}  // namespace headrace::model

namespace headrace {

Loaded load(const Source& source, const LoadOptions& options) try {
  model::check_cast_target(options.dtype);  // before any file is opened
  return model::load_tensors(model::ModelReader(source, options), options);
} catch (const std::bad_alloc&) {
  throw model::out_of_memory_for(source);
}

Report load_into(const std::map<std::string, Tensor>& targets, const Source& source,
                 const LoadOptions& options, bool strict) try {
  LoadOptions own = options;
  own.dtype.reset();  // each target has its own, and a named dtype would allow overflow
  const model::ModelReader model(source, own);
  return model::match_and_fill({model, own, model.report_builder()}, targets,
                               strict ? model::AllowedMismatch::none : model::AllowedMismatch::any);
} catch (const std::bad_alloc&) {
  throw model::out_of_memory_for(source);
}

Report verify(const Source& source, const LoadOptions& options) try {
  LoadOptions always = options;
  always.verify = Verify::always;
  const model::ModelReader model(source, always);
  // A copy in the node's cache can be intact while the server's file has been damaged in place.
  const auto shards = model.shards();
  const auto is_remote = [](const model::Shard* shard) {
    return shard->store->remote() != nullptr;
  };
  const auto is_weak = [](const model::Shard* shard) {
    return storage::cache::has_weak_copy(*shard->store);
  };
  if (!always.require && std::ranges::any_of(shards, is_weak) &&
      std::ranges::all_of(shards, is_remote))
    always.require = Route::remote;
  return model::verify_model(model, always);
} catch (const std::bad_alloc&) {
  throw model::out_of_memory_for(source);
}

}  // namespace headrace
