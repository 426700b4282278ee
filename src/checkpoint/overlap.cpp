#include "checkpoint/overlap.hpp"

#include <algorithm>

#include "model/shard.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::checkpoint {
namespace {

// The remainder of a whole stored tensor, from the checksums of its blocks.
std::uint32_t stored_remainder(const model::Shard::Entry& entry, const format::Checksums& stored) {
  std::uint32_t remainder = 0;
  for (std::uint64_t i = 0; i < stored.blocks_in(entry.extent.size); ++i) {
    const auto size = std::min(stored.block_size, entry.extent.size - i * stored.block_size);
    remainder =
        crc_move_past(remainder, size) ^ stored.sums[entry.first_sum + i] ^ crc_finish(0, size);
  }
  return remainder;
}

}  // namespace

std::unique_ptr<Overlap> Overlap::start(std::vector<SaveTensor>& tensors,
                                        const std::set<std::string>& names,
                                        const SaveOptions& options) {
  const auto is_deferred = [&](const SaveTensor& tensor) {
    return !tensor.device.is_host() && tensor.pieces.size() == 1 && tensor.pieces[0].is_copy() &&
           names.contains(tensor.info.name);
  };
  const auto is_captured = [&](const SaveTensor& tensor) {
    return !tensor.device.is_host() && !is_deferred(tensor);
  };
  const auto first = std::ranges::find_if(tensors, is_deferred);
  if (first == tensors.end()) return nullptr;
  std::unique_ptr<Overlap> overlap(new Overlap(engine::engine_or_shared(options.engine)));
  Runtime& runtime = Runtime::of(overlap->engine_);
  std::vector<SaveTensor> captured;
  std::ranges::copy_if(tensors, std::back_inserter(captured), is_captured);
  overlap->snapshot_.emplace(runtime, std::move(captured), options.stream, std::nullopt,
                             overlap->report_builder_);
  if (!overlap->snapshot_->is_whole()) return nullptr;

  std::vector<std::span<std::byte>> ranges;
  for (const SaveTensor& tensor : tensors) {
    if (!is_deferred(tensor)) continue;
    overlap->deferred_.emplace(tensor.info.name, ranges.size());
    ranges.emplace_back(tensor.pieces[0].first_target(), tensor.info.bytes());
  }
  overlap->sums_.emplace(runtime.pipeline(first->device).device(), ranges, options.stream);
  std::erase_if(tensors, is_captured);
  return overlap;
}

void Overlap::check_unchanged(const storage::Location& file) {
  const std::vector<std::uint32_t> at_call = sums_.value().wait();
  const model::Shard shard(Runtime::of(engine_).open(file), Verify::always);
  for (const model::Shard::Entry& entry : shard.entries) {
    const auto found = deferred_.find(entry.info.name);
    if (found == deferred_.end() ||
        at_call[found->second] == stored_remainder(entry, shard.checksums.value()))
      continue;
    fail(ErrorKind::argument,
         "tensor {} was changed while overlap=True was copying it, and not by an optimizer's step; "
         "call the save's wait_staged() before such a change, or save without overlap",
         quote(entry.info.name));
  }
}

void prepare_snapshot(DeviceId gpu, std::uint64_t bytes, Runtime& runtime) {
  runtime.pipeline(DeviceId());
  device::Device& device = runtime.pipeline(gpu).device();
  // Empty segments read nothing, and leave the device with room for the results of as many.
  const device::Piece nothing;
  std::vector<device::Segment> segments(1024 + bytes / MemorySums::segment_size);
  device.sum({{&nothing, 1}, segments})->wait();
  const std::uint64_t on_gpu = std::min(bytes, runtime.settings().snapshot_gpu_budget);
  for (const auto& [memory, size] : {std::pair(gpu, on_gpu), {DeviceId(), bytes - on_gpu}}) {
    // Tensors are aligned, and each of an overlapped save's two snapshots ends within a slab.
    device::SlabPool& pool = runtime.slabs(memory);
    if (size > 0) pool.reserve(device, size + size / 256 + pool.slab_size());
  }
}

}  // namespace headrace::checkpoint
