#include "checkpoint/overlap.hpp"

#include <algorithm>
#include <unordered_map>

#include "model/shard.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::checkpoint {
namespace {

// One block of GPU threads sums a segment, and one launch takes 256 segments.
constexpr std::uint64_t overlap_segment_size = 2 * MiB;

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

  std::vector<device::Piece> pieces;
  for (const SaveTensor& tensor : tensors) {
    if (!is_deferred(tensor)) continue;
    const std::uint64_t bytes = tensor.info.bytes();
    for (std::uint64_t skip = 0; skip < bytes; skip += overlap_segment_size) {
      overlap->segments_.push_back(
          {static_cast<std::uint32_t>(pieces.size()),
           static_cast<std::uint32_t>(std::min(overlap_segment_size, bytes - skip)), skip});
    }
    pieces.push_back(tensor.pieces[0]);
    overlap->deferred_.push_back(tensor.info.name);
  }
  device::Device& gpu = runtime.pipeline(first->device).device();
  overlap->summed_ = gpu.sum_on_stream({pieces, overlap->segments_}, options.stream);
  std::erase_if(tensors, is_captured);
  return overlap;
}

Overlap::~Overlap() {
  try {
    if (summed_) summed_->wait();  // the kernels write to memory of the fence
  } catch (...) {                  // NOLINT(bugprone-empty-catch): nobody wants the sums any more
  }
}

void Overlap::check_unchanged(const storage::Location& file) {
  if (summed_) std::exchange(summed_, nullptr)->wait();
  std::unordered_map<std::string_view, std::uint32_t> at_call;
  for (const device::Segment& segment : segments_) {
    std::uint32_t& remainder = at_call[deferred_[segment.piece]];
    remainder = crc_move_past(remainder, segment.size) ^ segment.remainder;
  }
  const model::Shard shard(Runtime::of(engine_).open(file), Verify::always);
  for (const model::Shard::Entry& entry : shard.entries) {
    const auto found = at_call.find(entry.info.name);
    if (found == at_call.end() || found->second == stored_remainder(entry, shard.checksums.value()))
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
  std::vector<device::Segment> segments(1024 + bytes / overlap_segment_size);
  device.sum({{&nothing, 1}, segments})->wait();
  const std::uint64_t on_gpu = std::min(bytes, runtime.settings().snapshot_gpu_budget);
  for (const auto& [memory, size] : {std::pair(gpu, on_gpu), {DeviceId(), bytes - on_gpu}}) {
    // Tensors are aligned, and each of an overlapped save's two snapshots ends within a slab.
    device::SlabPool& pool = runtime.slabs(memory);
    if (size > 0) pool.reserve(device, size + size / 256 + pool.slab_size());
  }
}

}  // namespace headrace::checkpoint
