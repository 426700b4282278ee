#include "cuda_decode_lane.hpp"

#include <algorithm>
#include <cstring>

#include "cuda_kernels.hpp"
#include "cuda_moves.hpp"
#include "nvcomp.hpp"
#include "refusal.hpp"

namespace headrace {
namespace {

using Plane = DecodeBatch::Plane;

// What the GPU is told of a batch, and what nvCOMP tells back: arrays at the start of the spare
// scratch, at these offsets. nvCOMP's temporary memory follows.
struct Tables {
  explicit Tables(const DecodeDemand& demand)
      : inputs(demand.runs * sizeof(MergeRun)),
        input_sizes(inputs + demand.planes * sizeof(void*)),
        outputs(input_sizes + demand.planes * sizeof(std::size_t)),
        output_sizes(outputs + demand.planes * sizeof(void*)),
        sizes_made(output_sizes + demand.planes * sizeof(std::size_t)),
        statuses(sizes_made + demand.planes * sizeof(std::size_t)),
        end(statuses + demand.planes * sizeof(int)),
        temporary(align_up(end, DecodeBatch::alignment)) {}

  std::size_t inputs;  // after the runs
  std::size_t input_sizes;
  std::size_t outputs;
  std::size_t output_sizes;
  std::size_t sizes_made;
  std::size_t statuses;
  std::size_t end;
  std::size_t temporary;
};

template <class T>
void put(std::span<std::byte> image, std::size_t array, std::size_t index, const T& value) {
  std::memcpy(&image[array + index * sizeof(T)], static_cast<const void*>(&value), sizeof(T));
}

template <class T>
T get(std::span<const std::byte> image, std::size_t array, std::size_t index) {
  T value;
  std::memcpy(&value, &image[array + index * sizeof value], sizeof value);
  return value;
}

// The sizes made start as zeros, so that a plane that nvCOMP passes over does not count as done.
std::vector<std::byte> image_of(const DecodeBatch& batch, const Tables& at) {
  std::vector<std::byte> image(at.end);
  for (std::size_t i = 0; i < batch.runs.size(); ++i) put(image, 0, i, batch.runs[i]);
  for (std::size_t i = 0; i < batch.planes.size(); ++i) {
    const Plane& plane = batch.planes[i];
    put(image, at.inputs, i, plane.stored.data());
    put(image, at.input_sizes, i, plane.stored.size());
    put(image, at.outputs, i, plane.plain.data());
    put(image, at.output_sizes, i, plane.plain.size());
  }
  return image;
}

void queue_decompression(const DecodeBatch& batch, const Tables& at, cudaStream_t stream) {
  std::byte* const tables = batch.spare.data();
  const nvcomp::Batch arrays{reinterpret_cast<std::byte**>(tables + at.inputs),
                             reinterpret_cast<std::size_t*>(tables + at.input_sizes),
                             reinterpret_cast<std::byte**>(tables + at.outputs),
                             reinterpret_cast<std::size_t*>(tables + at.output_sizes),
                             reinterpret_cast<std::size_t*>(tables + at.sizes_made),
                             reinterpret_cast<int*>(tables + at.statuses),
                             batch.planes.size()};
  const std::size_t size =
      nvcomp::temporary_size(batch.codec, arrays.count, batch.demand.plane_bytes, stream);
  nvcomp::decompress(batch.codec, arrays, tables + at.temporary, size, stream);
}

// A batch on its way. The GPU works on it until `wait` returns or throws.
class Decoding final : public Fence {
 public:
  Decoding(int ordinal, const DecodeBatch& batch, CudaFences& fences, cudaStream_t copies,
           cudaStream_t stream)
      : ordinal_(ordinal), stream_(stream), batch_(batch) {
    const OnGpu on_gpu(ordinal_);
    queue_or_drain(copies, [&] {
      copied_ = fences.timed(copies, [&](CudaFence& fence) { queue_frames(fence, copies); });
      decoded_ = fences.timed(stream_, [&](CudaFence& fence) { queue_work(fence); });
    });
  }

  void wait() override {
    decoded_->wait();
    if (batch_.planes.empty()) return;
    const OnGpu on_gpu(ordinal_);
    queue_copy(batch_.spare.first(at_.end).subspan(at_.sizes_made), &image_[at_.sizes_made],
               stream_);
    check_cuda(cudaStreamSynchronize(stream_), "finish a copy");
    for (std::size_t i = 0; i < batch_.planes.size(); ++i) {
      nvcomp::check(get<int>(image_, at_.statuses, i));
      if (get<std::size_t>(image_, at_.sizes_made, i) != batch_.planes[i].plain.size())
        throw Refusal(rejected_frames("nvCOMP made a plane of the wrong size"));
    }
  }

  std::vector<Span> phases() override {
    std::vector<Span> all = copied_->phases();
    std::ranges::copy(decoded_->phases(), std::back_inserter(all));
    return all;
  }

 private:
  void queue_frames(CudaFence& fence, cudaStream_t copies) const {
    for (const auto& [from, to] : batch_.copies) queue_copy(from, to, copies);
    fence.end_phase("copy");
  }

  void queue_work(CudaFence& fence) const {
    // A copy from pageable memory may wait for its stream, so it goes while that is idle.
    queue_copy(image_, batch_.spare.data(), stream_);
    copied_->hold_back(stream_);
    fence.end_phase("wait for the copy");
    if (!batch_.planes.empty()) {
      queue_decompression(batch_, at_, stream_);
      fence.end_phase("nvCOMP");
    }
    const std::span runs(reinterpret_cast<const MergeRun*>(batch_.spare.data()),
                         batch_.runs.size());
    check_cuda(launch_merges(runs, stream_), "launch a kernel");
    fence.end_phase("merge kernel");
    for (const auto& [plain, pieces] : batch_.deliveries) {
      queue_kernels(Direction::read, plain, pieces, stream_);
      fence.end_phase("scatter kernel");
    }
  }

  const int ordinal_;
  cudaStream_t stream_;
  const DecodeBatch& batch_;
  const Tables at_{batch_.demand};
  std::vector<std::byte> image_ = image_of(batch_, at_);
  std::unique_ptr<CudaFence> copied_;
  std::unique_ptr<CudaFence> decoded_;
};

class NvcompLane final : public DecodeLane {
 public:
  NvcompLane(int ordinal, CudaFences& fences, cudaStream_t copies)
      : ordinal_(ordinal), fences_(fences), copies_(copies) {}

  std::uint64_t work_size(Codec codec, const DecodeDemand& demand) const override {
    const std::uint64_t tables = Tables(demand).temporary;
    if (demand.planes == 0) return tables;
    const OnGpu on_gpu(ordinal_);
    return tables + nvcomp::temporary_size(codec, demand.planes, demand.plane_bytes, stream_.get());
  }

  std::unique_ptr<Fence> launch(const DecodeBatch& batch) override {
    return std::make_unique<Decoding>(ordinal_, batch, fences_, copies_, stream_.get());
  }

 private:
  const int ordinal_;
  CudaFences& fences_;
  cudaStream_t copies_;
  const CudaStream stream_ = make_stream();
};

}  // namespace

std::unique_ptr<DecodeLane> open_nvcomp_lane(int ordinal, CudaFences& fences, cudaStream_t copies) {
  nvcomp::require();
  const OnGpu on_gpu(ordinal);
  return std::make_unique<NvcompLane>(ordinal, fences, copies);
}

}  // namespace headrace
