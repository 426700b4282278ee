// Estimating from a sample of a model's frames whether packing would make it load faster.
#include <algorithm>

#include "codec/compressor.hpp"
#include "engine/runtime.hpp"
#include "engine/transfer.hpp"
#include "model/model_reader.hpp"
#include "tools/copy/repack.hpp"
#include "util/clock.hpp"
#include "util/crc32c.hpp"
#include "util/error.hpp"

namespace headrace::tools::copy {
namespace {

constexpr std::uint64_t max_samples = 512;
// A smaller gain is not worth the CPU time, or files that other tools cannot read.
constexpr double min_gain = 1.1;

struct SampledFrame {
  const model::Shard* shard = nullptr;
  codec::Framing::FrameLayout layout;
  std::uint64_t weight = 0;  // the bytes of the model that it stands for
  std::vector<std::byte> bytes = std::vector<std::byte>(layout.plain.size);
};

// The frames at evenly spaced bytes of the model.
std::vector<SampledFrame> choose_samples(const model::ModelReader& model, std::uint64_t total) {
  const std::uint64_t stride = align_up(total, max_samples) / max_samples;
  std::vector<SampledFrame> samples;
  std::uint64_t at = stride / 2;
  for (const model::Shard* shard : model.shards()) {
    const codec::Framing framing = shard->framing();
    for (; at < framing.data().size; at += stride) {
      const codec::Framing::FrameLayout layout =
          framing.layout(framing.frame_at(framing.data().offset + at));
      const bool is_repeat = !samples.empty() && samples.back().shard == shard &&
                             samples.back().layout.plain.offset == layout.plain.offset;
      if (!is_repeat) samples.push_back({shard, layout});
      samples.back().weight += stride;
    }
    at -= framing.data().size;
  }
  return samples;
}

void read_samples(std::vector<SampledFrame>& samples, engine::Pipeline& pipeline) {
  engine::ReportBuilder report_builder;
  engine::Transfer transfer(pipeline, report_builder, {});
  for (const SampledFrame& sample : samples) {
    if (&sample == samples.data() || (&sample - 1)->shard != sample.shard)
      transfer.admit(*sample.shard->store, sample.shard->frames.get());
  }
  for (SampledFrame& sample : samples) {
    const device::Piece piece{.origin = sample.layout.plain.offset,
                              .target = sample.bytes.data(),
                              .count = sample.bytes.size()};
    transfer.add(*sample.shard->store, {&piece, 1});
  }
  transfer.wait();
}

double seconds_for(const auto& work) {
  const auto start = Clock::now();
  work();
  return in_seconds(Clock::now() - start);
}

void time_codec(std::vector<SampledFrame>& samples, Codec codec, PackEstimate& estimate) {
  std::vector<std::byte> stored(codec::frame_size);
  // The codec makes its state on first use, which must not be timed.
  codec::encode_frame(codec, 1, samples.front().bytes, stored.data());
  double weight = 0;
  double size = 0;
  double packing = 0;
  double decoding = 0;
  for (SampledFrame& sample : samples) {
    const std::uint64_t plain = sample.bytes.size();
    const double copies = static_cast<double>(sample.weight) / static_cast<double>(plain);
    codec::FrameEntry entry;
    packing += copies * seconds_for([&] {
                 entry =
                     codec::encode_frame(codec, sample.layout.planes, sample.bytes, stored.data());
               });
    const auto frame = std::span(stored).first(entry.stored_size(plain));
    decoding += copies * seconds_for([&] {
                  if (crc32c(frame) == entry.crc)
                    codec::decode_frame(codec, entry, frame, sample.bytes);
                });
    size += copies * static_cast<double>(frame.size());
    weight += static_cast<double>(sample.weight);
    estimate.sampled_bytes += plain;
  }
  estimate.ratio = size / weight;
  estimate.pack_rate = weight / packing;
  estimate.decode_rate = weight / decoding;
}

}  // namespace

PackEstimate estimate_packing(const storage::Location& source, Codec codec, double storage_rate,
                              const CopyProgress& progress) {
  codec::require_codec(codec, source.redacted());
  Runtime& runtime = Runtime::of(Engine::shared());
  const model::ModelReader model(source, runtime, {.progress = progress});
  const auto scope = model::preparation_scope(model.options());
  PackEstimate estimate;
  for (const model::Shard* shard : model.shards()) estimate.bytes += shard->framing().data().size;
  if (estimate.bytes == 0) fail(ErrorKind::argument, "{}: holds no data to sample", model.name());
  engine::Pipeline& pipeline = runtime.pipeline(DeviceId());
  std::vector<SampledFrame> samples = choose_samples(model, estimate.bytes);
  read_samples(samples, pipeline);
  time_codec(samples, codec, estimate);
  estimate.threads = pipeline.sizing().threads;
  estimate.load_rate =
      std::min(storage_rate / estimate.ratio, estimate.decode_rate * estimate.threads);
  estimate.pays = estimate.load_rate >= min_gain * storage_rate;
  return estimate;
}

}  // namespace headrace::tools::copy
