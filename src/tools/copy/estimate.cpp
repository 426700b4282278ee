// Estimating from a sample of a model's frames whether packing would make it load faster.
#include <algorithm>

#include "codec/compressor.hpp"
#include "engine/runtime.hpp"
#include "engine/transfer.hpp"
#include "model/model_reader.hpp"
#include "tools/copy/repack.hpp"
#include "tools/decoder_trial.hpp"
#include "util/clock.hpp"
#include "util/error.hpp"

namespace headrace::tools::copy {
namespace {

constexpr std::uint64_t max_samples = 512;
// A smaller gain is not worth the CPU time, or files that other tools cannot read.
constexpr double min_gain = 1.1;

// Reads the frames at evenly spaced bytes of the model.
std::vector<FrameSample> read_samples(const model::ModelReader& model, Codec codec,
                                      std::uint64_t total) {
  const std::uint64_t stride = align_up(total, max_samples) / max_samples;
  std::vector<FrameSample> samples;
  engine::ReportBuilder report_builder;
  engine::Transfer transfer(model.runtime().pipeline(DeviceId()), report_builder, {});
  std::uint64_t at = stride / 2;
  for (const model::Shard* shard : model.shards()) {
    const codec::Framing framing = shard->framing(codec);
    std::vector<device::Piece> pieces;
    for (; at < framing.data().size; at += stride) {
      const auto [plain, planes, entry_offset] =
          framing.layout(framing.frame_at(framing.data().offset + at));
      if (pieces.empty() || pieces.back().origin != plain.offset) {
        samples.push_back({planes, 0, std::vector<std::byte>(plain.size)});
        pieces.push_back(
            {.origin = plain.offset, .target = samples.back().bytes.data(), .count = plain.size});
      }
      samples.back().weight += stride;
    }
    at -= framing.data().size;
    transfer.admit(*shard->store, shard->frames.get());
    transfer.add(*shard->store, pieces);
  }
  transfer.wait();
  return samples;
}

double seconds_for(const auto& work) {
  const auto start = Clock::now();
  work();
  return in_seconds(Clock::now() - start);
}

void time_codec(std::vector<FrameSample>& samples, Codec codec, PackEstimate& estimate) {
  std::vector<std::byte> stored(codec::frame_size);
  // The codec makes its state on first use, which must not be timed.
  codec::encode_frame(codec, 1, samples.front().bytes, stored.data());
  double weight = 0;
  double size = 0;
  double packing = 0;
  double decoding = 0;
  for (FrameSample& sample : samples) {
    const std::uint64_t plain = sample.bytes.size();
    const double copies = static_cast<double>(sample.weight) / static_cast<double>(plain);
    codec::FrameEntry entry;
    packing += copies * seconds_for([&] {
                 entry = codec::encode_frame(codec, sample.planes, sample.bytes, stored.data());
               });
    const auto frame = std::span(stored).first(entry.stored_size(plain));
    decoding +=
        copies * seconds_for([&] { codec::decode_frame(codec, entry, frame, sample.bytes); });
    size += copies * static_cast<double>(frame.size());
    weight += static_cast<double>(sample.weight);
    estimate.sampled_bytes += plain;
  }
  estimate.ratio = size / weight;
  estimate.pack_rate = weight / packing;
  estimate.decode_rate = weight / decoding;
}

}  // namespace

PackEstimate estimate_packing(const storage::Location& source, Codec codec, DeviceId device,
                              double storage_rate, const CopyProgress& progress) {
  codec::check_writable(codec, source.redacted());
  Runtime& runtime = Runtime::of(Engine::shared());
  const model::ModelReader model(source, runtime, {.progress = progress});
  const auto scope = model::preparation_scope(model.options());
  PackEstimate estimate;
  for (const model::Shard* shard : model.shards())
    estimate.bytes += shard->framing(codec).data().size;
  if (estimate.bytes == 0) fail(ErrorKind::argument, "{}: holds no data to sample", model.name());
  std::vector<FrameSample> samples = read_samples(model, codec, estimate.bytes);
  time_codec(samples, codec, estimate);
  engine::Pipeline& pipeline = runtime.pipeline(device);
  DecoderTrial trial = try_decoder(pipeline, codec, samples);
  trial.ratio = estimate.ratio;  // the trial's has short frames as full ones
  estimate.threads = pipeline.sizing().threads;
  estimate.decodes_on_gpu = trial.is_on_gpu;
  estimate.max_load_rate = trial.packed_rate;
  estimate.load_rate = trial.predict(storage_rate);
  estimate.pays = estimate.load_rate >= min_gain * std::min(storage_rate, trial.plain_rate);
  return estimate;
}

}  // namespace headrace::tools::copy
