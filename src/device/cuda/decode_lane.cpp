#include "device/cuda/decode_lane.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "device/cuda/kernels.hpp"
#include "device/cuda/moves.hpp"
#include "device/nvcomp.hpp"
#include "util/reason.hpp"

namespace headrace::device::cuda {
namespace {

using Plane = DecodeBatch::Plane;

// The offsets of the arrays that describe a batch to the GPU and receive nvCOMP's results. They lie
// at the start of the spare scratch, and nvCOMP's temporary memory follows them.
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

// Fills `image`, the host's copy of the tables. The output sizes start as zeros, so that a plane
// that nvCOMP skips does not count as done.
void fill_tables(const DecodeBatch& batch, const Tables& at, std::span<std::byte> image) {
  std::ranges::fill(image.subspan(at.sizes_made), std::byte{0});
  for (std::size_t i = 0; i < batch.runs.size(); ++i) put(image, 0, i, batch.runs[i]);
  for (std::size_t i = 0; i < batch.planes.size(); ++i) {
    const Plane& plane = batch.planes[i];
    put(image, at.inputs, i, plane.stored.data());
    put(image, at.input_sizes, i, plane.stored.size());
    put(image, at.outputs, i, plane.plain.data());
    put(image, at.output_sizes, i, plane.plain.size());
  }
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

// A launched batch. The GPU works on it until `wait` returns or throws.
class Decoding final : public Fence {
 public:
  // `image` is pinned, and holds the tables.
  Decoding(const DecodeBatch& batch, std::span<std::byte> image, CudaFences& fences,
           cudaStream_t stream)
      : stream_(stream), batch_(batch), image_(image) {
    fill_tables(batch_, at_, image_);
    decoded_ = fences.timed(stream_, [&](CudaFence& fence) { queue_work(fence); });
  }

  void wait() override {
    decoded_->wait();
    for (std::size_t i = 0; i < batch_.planes.size(); ++i) {
      nvcomp::check(get<int>(image_, at_.statuses, i));
      if (get<std::size_t>(image_, at_.sizes_made, i) != batch_.planes[i].plain.size())
        throw RouteUnavailable(rejected_frames("nvCOMP made a plane of the wrong size"));
    }
  }

  std::vector<Span> phases() override { return decoded_->phases(); }

 private:
  void queue_work(CudaFence& fence) const {
    queue_copy(image_, batch_.spare.data(), stream_);
    if (!batch_.planes.empty()) {
      queue_decompression(batch_, at_, stream_);
      queue_copy(batch_.spare.first(at_.end).subspan(at_.sizes_made), &image_[at_.sizes_made],
                 stream_);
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

  cudaStream_t stream_;
  const DecodeBatch& batch_;
  const Tables at_{batch_.demand};
  const std::span<std::byte> image_;
  std::unique_ptr<CudaFence> decoded_;
};

class NvcompLane final : public DecodeLane {
 public:
  NvcompLane(int ordinal, CudaFences& fences) : ordinal_(ordinal), fences_(fences) {}

  // nvCOMP reads a little past what it is given, and should not find bytes that were never written.
  void prepare(std::span<std::byte> scratch) override {
    const OnGpu on_gpu(ordinal_);
    check_cuda(cudaMemsetAsync(scratch.data(), 0, scratch.size(), stream_.get()), "clear memory");
    check_cuda(cudaStreamSynchronize(stream_.get()), "clear memory");
  }

  std::uint64_t work_size(Codec codec, const DecodeDemand& demand) const override {
    const std::uint64_t tables = Tables(demand).temporary;
    if (demand.planes == 0) return tables;
    const OnGpu on_gpu(ordinal_);
    return tables + nvcomp::temporary_size(codec, demand.planes, demand.plane_bytes, stream_.get());
  }

  std::unique_ptr<Fence> launch(const DecodeBatch& batch) override {
    const OnGpu on_gpu(ordinal_);
    const std::size_t size = Tables(batch.demand).end;
    if (size > image_size_) {
      // Freeing pinned memory waits for the GPU, so the buffer grows in large steps.
      const std::size_t room = std::bit_ceil(std::max(size, 256 * KiB));
      image_ = make_pinned_words(room / sizeof(std::uint32_t));
      image_size_ = room;
    }
    const std::span image(reinterpret_cast<std::byte*>(image_.get()), size);
    return std::make_unique<Decoding>(batch, image, fences_, stream_.get());
  }

 private:
  const int ordinal_;
  CudaFences& fences_;
  PinnedWords image_;
  std::size_t image_size_ = 0;
  const CudaStream stream_ = make_stream();
};

}  // namespace

std::unique_ptr<DecodeLane> open_nvcomp_lane(int ordinal, CudaFences& fences) {
  nvcomp::require();
  const OnGpu on_gpu(ordinal);
  return std::make_unique<NvcompLane>(ordinal, fences);
}

}  // namespace headrace::device::cuda
