#include "cuda_batches.hpp"

#include <algorithm>
#include <utility>

#include "arithmetic.hpp"
#include "cuda_moves.hpp"

namespace headrace {
namespace {

constexpr bool has_batches = CUDART_VERSION >= 13000;
// A copy's source fits the cache of the core that fills it. Twice the size, or half the count, is
// slower.
constexpr Batching batching{.size = MiB, .count = 16};

struct Copy {
  std::span<const std::byte> from;
  std::byte* to;
};

struct Member {
  std::vector<Copy> copies;
  std::vector<Summand> summands;
  std::exception_ptr error;
};

bool queue_as_one([[maybe_unused]] std::span<const Member> members,
                  [[maybe_unused]] cudaStream_t stream) {
#if CUDART_VERSION >= 13000
  std::vector<void*> targets;
  std::vector<const void*> sources;
  std::vector<std::size_t> sizes;
  for (const Member& member : members) {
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

// One transfer's bad address must not fail another's copies.
void queue_apart(std::span<Member> members, cudaStream_t stream) {
  for (Member& member : members) {
    try {
      for (const auto& [from, to] : member.copies) queue_copy(from, to, stream);
    } catch (...) {
      member.error = std::current_exception();
      member.summands.clear();
    }
  }
}

}  // namespace

struct CudaBatches::Batch {
  std::vector<Member> members;
  std::once_flag started;
  std::once_flag ended;
  std::unique_ptr<CudaFence> fence;
  std::exception_ptr error;
};

class CudaBatches::Share final : public Fence {
 public:
  Share(CudaBatches& batches, std::shared_ptr<Batch> batch, std::size_t index)
      : batches_(batches), batch_(std::move(batch)), index_(index) {}
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  // Or another's wait could start this copy after its source had gone.
  ~Share() override { batches_.wait(*batch_); }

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

std::unique_ptr<Fence> CudaBatches::deliver(const Landing& source, const Cargo& cargo) {
  Member member{.summands = summands_in_targets(cargo)};
  for (const Piece& piece : cargo.pieces)
    member.copies.push_back({source.between(piece.begin(), piece.end()), piece.first_target()});
  std::unique_lock lock(mutex_);
  const auto batch = gathering_ ? gathering_ : std::make_shared<Batch>();
  batch->members.reserve(batching.count);  // nothing may throw once there is a share
  auto share = std::make_unique<Share>(*this, batch, batch->members.size());
  batch->members.push_back(std::move(member));
  const bool is_full = batch->members.size() == batching.count;
  gathering_ = is_full ? nullptr : batch;
  lock.unlock();
  if (is_full) start(*batch);
  return share;
}

void CudaBatches::start(Batch& batch) {
  const auto queue = [&members = batch.members](CudaFence& fence, cudaStream_t stream) {
    if (members.size() == 1 || !queue_as_one(members, stream)) queue_apart(members, stream);
    fence.end_phase("copy");
    std::vector<Summand> summands;
    for (const Member& each : members)
      std::ranges::copy(each.summands, std::back_inserter(summands));
    fence.sum(summands);
  };
  std::call_once(batch.started, [&] {
    try {
      cudaStream_t stream = choose_stream_(std::ranges::any_of(
          batch.members, [](const Member& each) { return !each.summands.empty(); }));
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

}  // namespace headrace
