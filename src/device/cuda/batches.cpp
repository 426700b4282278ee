#include "device/cuda/batches.hpp"

#include <algorithm>
#include <utility>

#include "device/cuda/moves.hpp"
#include "util/arithmetic.hpp"

namespace headrace::device::cuda {
namespace {

constexpr bool has_batches = CUDART_VERSION >= 13000;
// At this size, a copy's source fits the cache of the core that fills it. Twice the size, or half
// the count, is slower.
constexpr Batching batching{.size = MiB, .count = 16};

bool queue_as_one([[maybe_unused]] std::span<const MemberCopy> copies,
                  [[maybe_unused]] cudaStream_t stream) {
#if CUDART_VERSION >= 13000
  std::vector<void*> targets;
  std::vector<const void*> sources;
  std::vector<std::size_t> sizes;
  for (const MemberCopy& copy : copies) {
    targets.push_back(copy.to);
    sources.push_back(copy.from.data());
    sizes.push_back(copy.from.size());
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

}  // namespace

struct CudaBatches::Batch {
  std::vector<BatchMember> members;
  std::uint64_t scratch = 0;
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

Batching batching_on(int ordinal) {
  int has_same_addresses = 0;
  check_cuda(cudaDeviceGetAttribute(&has_same_addresses,
                                    cudaDevAttrCanUseHostPointerForRegisteredMem, ordinal),
             "examine the GPU");
  // Where the GPU knows registered memory by another address, as under WSL, a batch faults.
  return has_batches && has_same_addresses != 0 ? batching : Batching();
}

void queue_member_copies(std::span<const MemberCopy> copies, bool as_one, cudaStream_t stream) {
  if (as_one && copies.size() > 1 && queue_as_one(copies, stream)) return;
  // One transfer's bad address must not fail another's.
  for (const auto& [member, from, to] : copies) {
    try {
      if (!member->error) queue_copy(from, to, stream);
    } catch (...) {
      member->error = std::current_exception();
    }
  }
}

std::unique_ptr<Fence> CudaBatches::add(BatchMember member) {
  std::unique_lock lock(mutex_);
  const bool fits = gathering_ && gathering_->scratch + member.scratch <= scratch_;
  const auto overfull = fits ? nullptr : gathering_;
  const auto batch = fits ? gathering_ : std::make_shared<Batch>();
  batch->members.reserve(batching.count);  // nothing may throw once the fence exists
  auto fence = std::make_unique<MemberFence>(*this, batch, batch->members.size());
  batch->scratch += member.scratch;
  batch->members.push_back(std::move(member));
  const bool is_full = batch->members.size() == batching.count;
  gathering_ = is_full ? nullptr : batch;
  lock.unlock();
  if (overfull) start(*overfull);
  if (is_full) start(*batch);
  return fence;
}

void CudaBatches::start(Batch& batch) {
  std::call_once(batch.started, [&] {
    try {
      batch.fence = queue_(batch.members);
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
