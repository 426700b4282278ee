// Whether packing a model would pay, from a sample of its frames.
#include <algorithm>

#include "clock.hpp"
#include "compressor.hpp"
#include "crc32c.hpp"
#include "fail.hpp"
#include "headrace/detail/packing.hpp"
#include "model.hpp"
#include "transfer.hpp"

namespace headrace::detail {
namespace {

constexpr std::uint64_t most_samples = 512;
// A smaller gain is not worth the CPU time, and files that other tools cannot read.
constexpr double least_gain = 1.1;

struct Sample {
  const Shard* shard = nullptr;
  Framing::Cut cut;
  std::uint64_t weight = 0;  // the bytes of the model that it stands for
  std::vector<std::byte> bytes = std::vector<std::byte>(cut.plain.size);
};

// The frames at evenly spaced bytes of the model.
std::vector<Sample> choose_samples(const Model& model, std::uint64_t total) {
  const std::uint64_t stride = align_up(total, most_samples) / most_samples;
  std::vector<Sample> samples;
  std::uint64_t at = stride / 2;
  for (const Shard* shard : model.shards()) {
    const Framing framing = shard->framing();
    for (; at < framing.data().size; at += stride) {
      const Framing::Cut cut = framing.cut(framing.frame_at(framing.data().offset + at));
      const bool is_taken = !samples.empty() && samples.back().shard == shard &&
                            samples.back().cut.plain.offset == cut.plain.offset;
      if (!is_taken) samples.push_back({shard, cut});
      samples.back().weight += stride;
    }
    at -= framing.data().size;
  }
  return samples;
}

void read_samples(std::vector<Sample>& samples, Pipeline& pipeline, const Poll& poll) {
  Tally tally;
  Transfer transfer(pipeline, tally, {});
  for (const Sample& sample : samples) {
    if (&sample == samples.data() || (&sample - 1)->shard != sample.shard)
      transfer.admit(*sample.shard->store, sample.shard->frames.get());
  }
  for (Sample& sample : samples) {
    const Piece piece{.origin = sample.cut.plain.offset,
                      .target = sample.bytes.data(),
                      .count = sample.bytes.size()};
    transfer.add(*sample.shard->store, {&piece, 1});
  }
  transfer.wait(poll);
}

double seconds_for(const auto& work) {
  const auto start = Clock::now();
  work();
  return in_seconds(Clock::now() - start);
}

void code_samples(std::vector<Sample>& samples, Codec codec, Estimate& estimate) {
  std::vector<std::byte> stored(frame_size);
  // The codec's state is made on its first use.
  encode_frame(codec, 1, samples.front().bytes, stored.data());
  double weight = 0;
  double size = 0;
  double packing = 0;
  double decoding = 0;
  for (Sample& sample : samples) {
    const std::uint64_t plain = sample.bytes.size();
    const double copies = static_cast<double>(sample.weight) / static_cast<double>(plain);
    FrameEntry entry;
    packing += copies * seconds_for([&] {
                 entry = encode_frame(codec, sample.cut.planes, sample.bytes, stored.data());
               });
    const auto frame = std::span(stored).first(entry.stored_size(plain));
    decoding += copies * seconds_for([&] {
                  if (crc32c(frame) == entry.crc) decode_frame(codec, entry, frame, sample.bytes);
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

Estimate estimate_packing(const std::filesystem::path& source, Codec codec, double storage_rate,
                          const Progress& progress) {
  require_codec(codec, shown(source));
  Runtime& runtime = Runtime::of(Engine::shared());
  const Model model(source, runtime, {.progress = progress});
  Estimate estimate;
  for (const Shard* shard : model.shards()) estimate.bytes += shard->framing().data().size;
  if (estimate.bytes == 0) fail(ErrorKind::argument, "{}: holds no data to sample", model.name());
  Pipeline& pipeline = runtime.pipeline(DeviceId());
  std::vector<Sample> samples = choose_samples(model, estimate.bytes);
  read_samples(samples, pipeline, model.poll());
  code_samples(samples, codec, estimate);
  estimate.threads = pipeline.sizing().threads;
  estimate.load_rate =
      std::min(storage_rate / estimate.ratio, estimate.decode_rate * estimate.threads);
  estimate.pays = estimate.load_rate >= least_gain * storage_rate;
  return estimate;
}

}  // namespace headrace::detail
