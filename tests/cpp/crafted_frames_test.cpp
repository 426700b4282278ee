// The GPU's decoder on crafted frames. Each frame has allocations of exactly its size, so that
// compute-sanitizer sees any access outside the frame.
#ifdef HEADRACE_HAS_CUDA

#include "crafted_frame.hpp"
#include "device/cuda/ans_kernels.hpp"
#include "device/cuda/context.hpp"
#include "rig.hpp"

namespace headrace::test {
namespace {

class CraftedFrames : public Rig {
 protected:
  // Returns whether the frame is sound.
  bool expect_as_on_cpu(const CraftedFrame& crafted) {
    Bytes wanted(crafted.plain_size, '\0');
    const codec::Verdict verdict = codec::decode_frame(Codec::ans, crafted.entry, crafted.stored,
                                                       std::as_writable_bytes(std::span(wanted)));
    if (verdict != codec::Verdict::sound) wanted.assign(wanted.size(), '\0');
    const Region stored =
        upload({reinterpret_cast<const char*>(crafted.stored.data()), crafted.stored.size()});
    const Region plain = upload(Bytes(wanted.size(), '?'));
    const auto shared = device::cuda::make_pinned_words(sizeof(device::CodedFrame));
    auto* frame = new (shared.get()) device::CodedFrame{
        reinterpret_cast<std::uintptr_t>(plain.data), reinterpret_cast<std::uintptr_t>(stored.data),
        static_cast<std::uint32_t>(wanted.size()), crafted.entry};
    EXPECT_EQ(device::cuda::launch_decode({frame, 1}, nullptr, nullptr), cudaSuccess);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    EXPECT_EQ(frame->verdict, verdict);
    EXPECT_TRUE(same_values(download(plain), wanted));
    return verdict == codec::Verdict::sound;
  }
};

// ANS_CORPUS may name the larger corpus that `make fuzz` leaves in build/fuzz/corpus/ans.
TEST_P(CraftedFrames, GetTheCpusVerdictAndBytes) {
  const char* const corpus = std::getenv("ANS_CORPUS");
  std::array<unsigned, 2> by_soundness{};
  for (const auto& file : fs::directory_iterator(corpus != nullptr ? corpus : ANS_INPUTS)) {
    SCOPED_TRACE(file.path());
    Bytes input = read_file(file.path());
    for (int changes = 0; changes < 4 && !input.empty(); ++changes) {
      if (const auto frame = CraftedFrame::parse(input))
        ++by_soundness.at(expect_as_on_cpu(*frame));
      input[pick(random, 0, input.size() - 1)] = random_bytes(random, 1)[0];
    }
  }
  EXPECT_THAT(by_soundness, testing::Each(testing::Gt(3U)));
}

INSTANTIATE_TEST_SUITE_P(On, CraftedFrames, testing::Values(Hardware::gpu), hardware_name);

}  // namespace
}  // namespace headrace::test

#endif
