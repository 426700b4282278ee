#include "engine/host_ring.hpp"

#include <algorithm>
#include <array>

#include "util/threads.hpp"

namespace headrace::engine {
namespace {

// How many batches are being read, transformed and written at once.
struct StageDepths {
  std::size_t read = 0;
  std::size_t transform = 0;
  std::size_t write = 0;

  std::size_t buffers() const { return read + transform + write + 1; }
};

StageDepths depths_for(const RingStages& stages, const Sizing& sizing, std::size_t buffers) {
  const std::size_t share = (buffers - 1) / (stages.transform ? 3 : 2);
  const std::size_t local = std::min<std::size_t>(share, sizing.queue_depth);
  StageDepths depths{local, stages.transform ? std::min<std::size_t>(share, sizing.threads + 2) : 0,
                     stages.write ? local : 0};
  const std::size_t spare =
      (buffers - depths.buffers()) / (stages.reads_remote && stages.writes_remote ? 2 : 1);
  if (stages.reads_remote) depths.read += spare;
  if (stages.writes_remote) depths.write += spare;
  return depths;
}

void end_stage(RingBatch& batch) {
  for (Transfer& transfer : batch.transfers) transfer.wait();
  batch.transfers.clear();
  if (batch.transformed.valid()) batch.transformed.get();
}

}  // namespace

void RingBatch::start(Pipeline& pipeline, ReportBuilder& report_builder,
                      const TransferConfig& config, storage::Store& store,
                      std::span<const device::Piece> pieces, const codec::Frames* frames) {
  Transfer& transfer = transfers.emplace_back(pipeline, report_builder, config);
  transfer.admit(store, frames);
  transfer.add(store, pieces);
}

HostRing::HostRing(Runtime& runtime, std::uint64_t max_buffer_size)
    : pipeline_(runtime.pipeline(DeviceId())),
      buffer_size_(std::min(max_buffer_size, pipeline_.sizing().slot_size)),
      max_buffers_(runtime.settings().pinned_budget / buffer_size_) {}

void HostRing::run(std::size_t count, const RingStages& stages) {
  const StageDepths depths = depths_for(stages, pipeline_.sizing(), max_buffers_);
  std::vector<RingBatch> batches(std::min(count, depths.buffers()));
  if (const std::uint64_t size = batches.size() * buffer_size_; memory_.bytes().size() < size) {
    memory_ = device::StagingMemory(size, std::nullopt);
    if (memory_.bytes().empty()) throw std::bad_alloc();
  }
  for (std::size_t i = 0; i < batches.size(); ++i)
    batches[i].buffer = memory_.bytes().subspan(i * buffer_size_, buffer_size_);

  BlockingPool threads("headrace-pack", pipeline_.sizing().threads);  // ends before the batches
  const RingStages::Stage submit = [&](RingBatch& batch) {
    if (!stages.transform) return;
    const auto task = std::make_shared<std::packaged_task<void()>>(
        [&stages, &batch] { stages.transform(batch); });
    batch.transformed = task->get_future();
    threads.submit([task] { (*task)(); });
  };
  // Each stage, with the number of turns by which it follows the first.
  const std::array<std::pair<const RingStages::Stage*, std::size_t>, 4> lagging{
      {{&stages.read, 0},
       {&submit, depths.read},
       {&stages.write, depths.read + depths.transform},
       {&stages.finish, depths.buffers() - 1}}};
  for (std::size_t turn = 0; turn < count + depths.buffers() - 1; ++turn) {
    for (const auto& [stage, lag] : lagging) {
      if (turn < lag || turn - lag >= count) continue;
      RingBatch& batch = batches[(turn - lag) % batches.size()];
      end_stage(batch);
      batch.number = turn - lag;
      if (*stage) (*stage)(batch);
      check_cancelled();
    }
  }
}

}  // namespace headrace::engine
