#include "tools/decoder_trial.hpp"

#include <algorithm>
#include <cstring>
#include <random>

#include "device/convert.hpp"
#include "engine/transfer.hpp"
#include "storage/memory_store.hpp"

namespace headrace::tools {
namespace {

constexpr std::uint64_t max_trial_size = 256 * MiB;

struct PackedImage {
  std::vector<std::byte> stored;
  std::unique_ptr<codec::Frames> frames;
};

// Each sample becomes a tensor of equal frames. A short sample is repeated to fill a frame.
PackedImage make_image(Codec codec, std::span<const FrameSample> samples) {
  std::uint64_t total = 0;
  for (const FrameSample& sample : samples) total += sample.weight;
  const std::uint64_t bytes_for_a_frame =
      std::max(codec::frame_size, total / (max_trial_size / codec::frame_size));
  PackedImage image;
  codec::Framing framing(codec, 0);
  std::string index;
  std::vector<std::byte> frame(codec::frame_size);
  for (const auto& [planes, weight, bytes] : samples) {
    for (std::size_t i = 0; i < frame.size(); ++i) frame[i] = bytes[i % bytes.size()];
    const codec::FrameEntry entry = codec::encode_frame(codec, planes, frame, frame.data());
    const auto stored = std::span(frame).first(entry.stored_size(frame.size()));
    const std::size_t first = framing.count();
    const std::array dtypes{DType::u8, DType::bf16, DType::f32, DType::f64};
    const std::uint64_t copies = std::max<std::uint64_t>(1, weight / bytes_for_a_frame);
    framing.add({"", dtypes.at(std::bit_width(planes) - 1), {copies, frame.size() / planes}});
    index.resize(framing.index_size());
    for (std::size_t number = first; number < framing.count(); ++number) {
      codec::Framing::write_entry(index, framing.layout(number), entry);
      image.stored.insert(image.stored.end(), stored.begin(), stored.end());
    }
  }
  image.frames = std::make_unique<codec::Frames>("a sample", std::move(framing), std::move(index),
                                                 Extent{0, image.stored.size()});
  return image;
}

// The first load starts the engine, and faults the target in.
Report fastest_load(engine::Pipeline& pipeline, storage::Store& store, const codec::Frames* frames,
                    const Region& target) {
  std::vector<Report> loads(4);
  for (Report& load : loads) {
    engine::ReportBuilder report_builder;
    engine::Transfer transfer(pipeline, report_builder, {.reaches_storage = false});
    const device::Piece piece{.target = target.data, .count = target.size};
    transfer.admit(store, frames);
    transfer.add(store, {&piece, 1});
    transfer.wait();
    load = report_builder.report();
  }
  return std::ranges::min(loads, {}, &Report::seconds);
}

}  // namespace

DecoderTrial try_decoder(engine::Pipeline& pipeline, Codec codec,
                         std::span<const FrameSample> samples) {
  PackedImage image = make_image(codec, samples);
  storage::MemoryStore store({image.stored});
  const Region target = pipeline.device().allocate(image.frames->framing().data().size);
  const Report packed = fastest_load(pipeline, store, image.frames.get(), target);
  const Report plain =
      fastest_load(pipeline, store, nullptr, target.subrange(0, image.stored.size()));
  const auto rate_of = [](const Report& load) {
    return static_cast<double>(load.bytes) / load.seconds;
  };
  return {static_cast<double>(plain.bytes) / static_cast<double>(packed.bytes), rate_of(packed),
          rate_of(plain), packed.decoded.contains("gpu")};
}

FrameSample sample_of_weights(std::uint64_t weight) {
  std::mt19937 random;
  std::normal_distribution<float> normal(0, 0.02F);
  std::vector<device::BFloat16::Bits> values(codec::frame_size / sizeof(device::BFloat16::Bits));
  std::ranges::generate(values, [&] { return device::BFloat16::encode(normal(random)); });
  const auto bytes = std::as_bytes(std::span(values));
  return {sizeof values[0], weight, {bytes.begin(), bytes.end()}};
}

}  // namespace headrace::tools
