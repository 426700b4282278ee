#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "device/cuda/ans_kernels.hpp"
#include "device/cuda/batches.hpp"
#include "device/cuda/checksums.hpp"
#include "device/cuda/context.hpp"
#include "device/cuda/decoder.hpp"
#include "device/cuda/fence.hpp"
#include "device/cuda/gather.hpp"
#include "device/cuda/moves.hpp"
#include "device/gpu.hpp"
#include "util/error.hpp"
#include "util/extent.hpp"
#include "util/reason.hpp"
#include "util/text.hpp"

namespace headrace::device::cuda {
namespace {

constexpr std::uint64_t max_unbroken_copies = 256 * MiB;

std::span<Segment> segments_in(const CopyList& list, const Group& group) {
  const auto first_of = [&](const Piece* piece) {
    const auto index = static_cast<std::uint32_t>(piece - list.pieces.data());
    return std::ranges::lower_bound(list.segments, index, {}, &Segment::piece);
  };
  return {first_of(group.pieces.data()), first_of(group.pieces.data() + group.pieces.size())};
}

HostRegistration register_on(int ordinal, const BufferView& memory) {
  const OnGpu on_gpu(ordinal);
  const cudaError_t status =
      cudaHostRegister(memory.bytes.data(), memory.bytes.size(),
                       memory.is_mapping ? cudaHostRegisterReadOnly : cudaHostRegisterDefault);
  if (status == cudaSuccess) return {memory.bytes.data(), CudaDeleter{ordinal}};
  cudaGetLastError();
  const char* cause = cudaGetErrorString(status);
  if (memory.is_mapping) {
    throw RouteUnavailable({"mapping_refused",
                            fmt::format("CUDA cannot pin a file's pages in place ({}).", cause),
                            ""});
  }
  throw RouteUnavailable(
      {"pinning_refused",
       fmt::format("CUDA cannot pin host memory ({}), so copies are slower.", cause),
       "Raise the memlock limit with 'ulimit -l', or lower the option pinned_budget."});
}

class CudaPin final : public Pin {
 public:
  CudaPin(int ordinal, const BufferView& memory) : registration_(register_on(ordinal, memory)) {}

 private:
  HostRegistration registration_;
};

class CudaDevice final : public Device {
 public:
  CudaDevice(int ordinal, std::uint64_t scratch_size)
      : ordinal_(ordinal),
        scratch_size_(scratch_size),
        traits_{DeviceId::cuda(ordinal), node::numa_node_of(pci_address_of_gpu(ordinal)),
                batching_on(ordinal)} {
    const OnGpu on_gpu(ordinal_);
    for (Lane& lane : lanes_) lane.stream = make_stream();
    encode_stream_ = make_stream();
  }

  const DeviceTraits& traits() const override { return traits_; }
  Region allocate(std::uint64_t bytes) override { return allocate_on_gpu(ordinal_, bytes); }

  std::uint64_t free_bytes() override {
    const OnGpu on_gpu(ordinal_);
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "measure free memory");
    return free;
  }

  std::unique_ptr<Pin> pin(const BufferView& memory) override {
    return std::make_unique<CudaPin>(ordinal_, memory);
  }

  bool is_pinned(const void* address) override {
    const OnGpu on_gpu(ordinal_);
    cudaPointerAttributes attributes{};
    check_cuda(cudaPointerGetAttributes(&attributes, address), "examine host memory");
    return attributes.type != cudaMemoryTypeUnregistered;
  }

  // Flags are reused, because freeing pinned memory waits for all work on the GPU.
  std::shared_ptr<OverflowFlag> make_overflow_flag() override {
    const OnGpu on_gpu(ordinal_);
    const auto words = std::make_shared<PinnedWords>(spare_flags_.take());
    return {new (words->get()) OverflowFlag(),
            [this, words](OverflowFlag*) { spare_flags_.give_back(std::move(*words)); }};
  }

  bool is_idle(void* stream) override {
    const OnGpu on_gpu(ordinal_);
    return stream_is_idle(stream);
  }

  void after(void* stream, std::function<void()> ready) override {
    const OnGpu on_gpu(ordinal_);
    after_stream(stream, std::move(ready));
  }

  void as_current(const std::function<void()>& call) override { with_device(traits_.id, call); }

  void time_phases() override { fences_.time_phases(); }

  std::unique_ptr<Fence> deliver(const BufferView& source, const CopyList& list,
                                 CopyMode mode) override {
    return move(Direction::read, source, list, mode);
  }

  std::unique_ptr<Fence> collect(const BufferView& target, const CopyList& list,
                                 CopyMode mode) override {
    return move(Direction::write, target, list, mode);
  }

  std::unique_ptr<Fence> sum(const CopyList& list) override {
    return fences_.timed(next_lane().stream.get(),
                         [&](CudaFence& fence) { fence.sum(segments_in_targets(list)); });
  }

  std::unique_ptr<Fence> sum_on_stream(const CopyList& list, void* stream) override {
    return fences_.fenced(static_cast<cudaStream_t>(stream),
                          [&](CudaFence& fence) { fence.sum(segments_in_targets(list)); });
  }

  std::unique_ptr<Fence> capture(std::span<const Capture> captures, void* stream_handle) override {
    auto* stream = static_cast<cudaStream_t>(stream_handle);
    return fences_.fenced(stream, [&](CudaFence&) {
      std::uint64_t unbroken = 0;
      for (const auto& [view, pieces] : captures) {
        for (const Group& group : group_pieces(pieces, view.bytes.size())) {
          group.by_kernel ? queue_kernels(Direction::write, view, group.pieces, stream)
                          : queue_copies(Direction::write, view, group.pieces, stream);
        }
        // The copy engine serves no other stream, not even to read a loss, until this one waits for
        // a kernel. An event does not have that effect.
        unbroken += view.on_device ? 0 : view.bytes.size();
        if (unbroken >= max_unbroken_copies) {
          check_cuda(launch_sums({.count = 1}, nullptr, stream), "launch a kernel");
          unbroken = 0;
        }
      }
    });
  }

  std::unique_ptr<Fence> gather(std::span<const Gather> gathers, void* stream_handle) override {
    auto* stream = static_cast<cudaStream_t>(stream_handle);
    return fences_.fenced(stream, [&](CudaFence&) {
      for (const Gather& each : gathers) check_cuda(launch_gather(each, stream), "launch a kernel");
    });
  }

  void open_decoder(const Region& scratch) override {
    const OnGpu on_gpu(ordinal_);
    decoder_.emplace(fences_, scratch, traits_.batching.size > 0);
  }

  std::unique_ptr<Fence> decode(const BufferView& stored, const FrameList& frames,
                                const CopyList& list, CopyMode mode) override {
    return decoder_->decode(stored, frames, list, mode);
  }

  // The tensors are collected first, so that the checksums and both passes of the encoder see the
  // same bytes, even if another stream changes the tensors.
  std::unique_ptr<Fence> encode(const EncodeBuffers& buffers, const FrameList& frames,
                                const CopyList& list) override {
    cudaStream_t stream = encode_stream_.get();
    const BufferView plain{buffers.plain, frames.plain.offset, false, true};
    std::vector<CodedFrame*> addresses;
    for (CodedFrame& frame : frames.frames) addresses.push_back(&frame);
    return fences_.fenced(stream, [&](CudaFence& fence) {
      queue_kernels(Direction::write, plain, list.pieces, stream);
      fence.sum(segments_in_view(plain, list));
      check_cuda(launch_encode(fence.share_frames(addresses), buffers, stream), "launch a kernel");
    });
  }

 private:
  struct Lane {
    CudaStream stream;
    std::mutex mutex;  // keeps a copy into scratch next to the kernels that read it
    Region scratch;
  };

  // Copies are fastest on one stream for each direction.
  cudaStream_t copy_stream(Direction direction) const {
    return lanes_.at(direction == Direction::read ? 0 : 1).stream.get();
  }

  // Kernels alternate between the lanes, so that each overlaps the next copy.
  Lane& next_lane() { return lanes_.at(turn_++ % lanes_.size()); }

  std::unique_ptr<Fence> move(Direction direction, const BufferView& view, const CopyList& list,
                              CopyMode mode) {
    const auto pieces = list.pieces;
    const bool sums = !list.segments.empty();
    const bool is_one_copy = !sums && pieces.size() == 1 && pieces[0].is_copy();
    const auto groups = is_one_copy ? std::vector<Group>() : group_pieces(pieces, scratch_size_);
    if (std::ranges::none_of(groups, &Group::by_kernel)) {
      if (mode == CopyMode::batched)
        return batches_.add({view, {pieces.begin(), pieces.end()}, list.segments});
      if (!sums) return copy_each(direction, view, pieces, mode);
    }
    Lane& lane = next_lane();
    return fences_.timed(lane.stream.get(), [&](CudaFence& fence) {
      for (const Group& group : groups) {
        const CopyList own{pieces, segments_in(list, group)};
        if (group.by_kernel) {
          move_by_kernel(direction, lane, fence, view, group, own);
        } else {
          queue_copies(direction, view, group.pieces, lane.stream.get());
          fence.end_phase("copy");
          fence.sum(segments_in_targets(own));
        }
      }
    });
  }

  // The members' sources are pinned, and their pieces are plain copies.
  std::unique_ptr<CudaFence> queue_batch(std::span<BatchMember> members) {
    std::vector<MemberCopy> copies;
    bool sums = false;
    for (BatchMember& member : members) {
      sums = sums || !member.segments.empty();
      for (const Piece& piece : member.pieces) {
        copies.push_back(
            {&member, member.source.between(piece.begin(), piece.end()), piece.first_target()});
      }
    }
    cudaStream_t stream = sums ? next_lane().stream.get() : copy_stream(Direction::read);
    return fences_.timed(stream, [&](CudaFence& fence) {
      queue_member_copies(copies, members.size() > 1, stream);
      fence.end_phase("copy");
      std::vector<GpuSegment> gpu_segments;
      for (const BatchMember& member : members) {
        if (member.error) continue;
        std::ranges::copy(segments_in_targets({member.pieces, member.segments}),
                          std::back_inserter(gpu_segments));
      }
      fence.sum(gpu_segments);
    });
  }

  std::unique_ptr<Fence> copy_each(Direction direction, const BufferView& view,
                                   std::span<const Piece> pieces, CopyMode mode) {
    if (mode == CopyMode::async) {
      cudaStream_t stream = copy_stream(direction);
      return fences_.timed(stream, [&](CudaFence& fence) {
        queue_copies(direction, view, pieces, stream);
        fence.end_phase("copy");
      });
    }
    // A blocking copy has a stream to itself, so that it does not wait for other transfers' copies.
    const OnGpu on_gpu(ordinal_);
    CudaStream stream = spare_streams_.take();
    queue_or_drain(stream.get(), [&] { queue_copies(direction, view, pieces, stream.get()); });
    check_cuda(cudaStreamSynchronize(stream.get()), "finish a copy");
    spare_streams_.give_back(std::move(stream));
    return nullptr;
  }

  void move_by_kernel(Direction direction, Lane& lane, CudaFence& fence, const BufferView& view,
                      const Group& group, const CopyList& list) const {
    cudaStream_t stream = lane.stream.get();
    const std::uint64_t begin = group.pieces.front().begin();
    const auto bytes = view.between(begin, group.pieces.back().end());
    const std::lock_guard lock(lane.mutex);
    const auto copy = [&](std::span<const std::byte> from, std::byte* to) {
      queue_copy(from, to, stream);
      fence.end_phase("copy");
    };
    BufferView near{bytes, begin, false, true};
    if (!view.on_device) {
      if (lane.scratch.data == nullptr) lane.scratch = allocate_scratch();
      near.bytes = {lane.scratch.subrange(0, bytes.size()).data, bytes.size()};
      if (direction == Direction::read) copy(bytes, near.bytes.data());
    }
    queue_kernels(direction, near, group.pieces, stream);
    fence.end_phase(direction == Direction::read ? "scatter kernel" : "gather kernel");
    fence.sum(segments_in_view(near, list));
    if (!view.on_device && direction == Direction::write) copy(near.bytes, bytes.data());
  }

  Region allocate_scratch() const {
    try {
      return allocate_on_gpu(ordinal_, scratch_size_);
    } catch (const std::bad_alloc&) {
      fail(ErrorKind::out_of_memory,
           "cuda:{} has no room for {} of scratch; lower the option scratch_budget", ordinal_,
           format_bytes(scratch_size_));
    }
  }

  const int ordinal_;
  const std::uint64_t scratch_size_;
  const DeviceTraits traits_;
  CudaFences fences_{ordinal_};
  ReusePool<CudaStream> spare_streams_{make_stream};
  ReusePool<PinnedWords> spare_flags_{
      [] { return make_pinned_words(sizeof(OverflowFlag) / sizeof(std::uint32_t)); }};
  std::array<Lane, 2> lanes_;
  std::atomic<std::size_t> turn_ = 0;
  CudaBatches batches_{std::bind_front(&CudaDevice::queue_batch, this)};
  CudaStream encode_stream_;
  std::optional<CudaDecoder> decoder_;
};

}  // namespace
}  // namespace headrace::device::cuda

namespace headrace::device {

std::unique_ptr<Device> open_gpu(int ordinal, std::uint64_t slot_size) {
  cuda::require_gpu(ordinal);
  return std::make_unique<cuda::CudaDevice>(ordinal, slot_size);
}

}  // namespace headrace::device
