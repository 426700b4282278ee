#include "device/cuda/batches.hpp"

#include <algorithm>
#include <utility>

#include "device/cuda/moves.hpp"
#include "util/arithmetic.hpp"

namespace headrace::device::cuda {

// One delivery in a batch.
// NOLINTNEXTLINE(misc-use-internal-linkage): a class that the header declares holds one
struct BatchedDelivery {
  struct Copy {
    std::span<const std::byte> from;
    std::byte* to;
  };

  std::vector<Copy> copies;
  std::vector<GpuSegment> gpu_segments;
  std::exception_ptr error;
};

namespace {

constexpr bool has_batches = CUDART_VERSION >= 13000;
// At this size, a copy's source fits the cache of the core that fills it. Twice the size, or half
// the count, is slower.
constexpr Batching batching{.size = MiB, .count = 16};

bool queue_as_one([[maybe_unused]] std::span<const BatchedDelivery> members,
                  [[maybe_unused]] cudaStream_t stream) {
#if CUDART_VERSION >= 13000
  std::vector<void*> targets;
  std::vector<const void*> sources;
  std::vector<std::size_t> sizes;
  for (const BatchedDelivery& member : members) {
    for (const auto& [from, to] : member.copies) {
      targets.push_back(to);
      sources.push_back(from.data());
      sizes.push_back(from.size());
    }
  }
  cudaMemcpyAttributes in_order{};
  in_order.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  std::size_t from_the_first = 0;
  if (cudaMemcpyBatchAsync(targets.data(), sources.data(), sizes.data(), sizes.size(), &in_order,
                           &from_the_first, 1, stream) == cudaSuccess) {
    return true;
  }
  cudaGetLastError();
#endif
  return false;
}

// Queues each member's copies by themselves, so that one transfer's bad address does not fail
// another's.
void queue_separately(std::span<BatchedDelivery> members, cudaStream_t stream) {
  for (BatchedDelivery& member : members) {
    try {
      for (const auto& [from, to] : member.copies) queue_copy(from, to, stream);
    } catch (...) {
      member.error = std::current_exception();
      member.gpu_segments.clear();
    }
  }
}

}  // namespace

struct CudaBatches::Batch {
  std::vector<BatchedDelivery> members;
  std::once_flag started;
  std::once_flag ended;
  std::unique_ptr<CudaFence> fence;
  std::exception_ptr error;
};

class CudaBatches::MemberFence final : public Fence {
 public:
  MemberFence(CudaBatches& batches, std::shared_ptr<Batch> batch, std::size_t index)
      : batches_(batches), batch_(std::move(batch)), index_(index) {}
  MemberFence(const MemberFence&) = delete;
  MemberFence& operator=(const MemberFence&) = delete;
  // Waits, since another member's wait could otherwise start this copy after its source had gone.
  ~MemberFence() override { batches_.wait(*batch_); }

  void wait() override {
    batches_.wait(*batch_);
    for (const auto& error : {batch_->error, batch_->members[index_].error}) {
      if (error) std::rethrow_exception(error);
    }
  }

  std::vector<Span> phases() override {
    return index_ == 0 ? batch_->fence->phases() : std::vector<Span>();
  }

 private:
  CudaBatches& batches_;
  std::shared_ptr<Batch> batch_;
  std::size_t index_;
};

Batching CudaBatches::batching_on(int ordinal) {
  int has_same_addresses = 0;
  check_cuda(cudaDeviceGetAttribute(&has_same_addresses,
                                    cudaDevAttrCanUseHostPointerForRegisteredMem, ordinal),
             "examine the GPU");
  // Where the GPU knows registered memory by another address, as under WSL, a batch faults.
  return has_batches && has_same_addresses != 0 ? batching : Batching();
}

std::unique_ptr<Fence> CudaBatches::deliver(const BufferView& source, const CopyList& list) {
  BatchedDelivery member{.gpu_segments = segments_in_targets(list)};
  for (const Piece& piece : list.pieces)
    member.copies.push_back({source.between(piece.begin(), piece.end()), piece.first_target()});
  std::unique_lock lock(mutex_);
  const auto batch = gathering_ ? gathering_ : std::make_shared<Batch>();
  batch->members.reserve(batching.count);  // nothing may throw once the fence exists
  auto fence = std::make_unique<MemberFence>(*this, batch, batch->members.size());
  batch->members.push_back(std::move(member));
  const bool is_full = batch->members.size() == batching.count;
  gathering_ = is_full ? nullptr : batch;
  lock.unlock();
  if (is_full) start(*batch);
  return fence;
}

void CudaBatches::start(Batch& batch) {
  const auto queue = [&members = batch.members](CudaFence& fence, cudaStream_t stream) {
    if (members.size() == 1 || !queue_as_one(members, stream)) queue_separately(members, stream);
    fence.end_phase("copy");
    std::vector<GpuSegment> gpu_segments;
    for (const BatchedDelivery& each : members)
      std::ranges::copy(each.gpu_segments, std::back_inserter(gpu_segments));
    fence.sum(gpu_segments);
  };
  std::call_once(batch.started, [&] {
    try {
      cudaStream_t stream = choose_stream_(std::ranges::any_of(
          batch.members, [](const BatchedDelivery& each) { return !each.gpu_segments.empty(); }));
      batch.fence = fences_.timed(stream, [&](CudaFence& fence) { queue(fence, stream); });
    } catch (...) {
      batch.error = std::current_exception();
    }
  });
}

void CudaBatches::wait(Batch& batch) {
  std::call_once(batch.ended, [&] {
    std::unique_lock lock(mutex_);
    if (gathering_.get() == &batch) gathering_ = nullptr;
    lock.unlock();
    start(batch);
    try {
      if (batch.fence) batch.fence->wait();
    } catch (...) {
      batch.error = std::current_exception();
    }
  });
}

}  // namespace headrace::device::cuda
