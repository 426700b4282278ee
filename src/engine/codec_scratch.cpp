#include "engine/codec_scratch.hpp"

#include <utility>

#include "util/error.hpp"
#include "util/reason.hpp"
#include "util/text.hpp"

namespace headrace::engine {

Region CodecScratch::allocate() const {
  if (device::max_decoded_size(budget_) == 0) {
    throw RouteUnavailable({"decode_budget_low",
                            fmt::format("The GPU cannot code frames in {}, so the CPU codes them.",
                                        format_bytes(budget_)),
                            "Raise the option decode_gpu_budget."});
  }
  try {
    return device_.allocate(budget_);
  } catch (const std::bad_alloc&) {
    throw RouteUnavailable(
        {"no_gpu_scratch",
         fmt::format("The GPU has no room for {} to code frames in, so the CPU codes them.",
                     format_bytes(budget_)),
         "Free some GPU memory, or lower the option decode_gpu_budget."});
  }
}

std::uint64_t CodecScratch::open_decoder() {
  const std::lock_guard lock(mutex_);
  if (!is_decoder_open_) device_.open_decoder(allocate());
  is_decoder_open_ = true;
  return device::max_decoded_size(budget_);
}

std::shared_ptr<const Region> CodecScratch::lease_for_encoding() {
  std::unique_lock lock(mutex_);
  Region region = std::exchange(idle_, {});
  lock.unlock();
  return {new Region(region.data != nullptr ? std::move(region) : allocate()), [this](Region* own) {
            const std::unique_ptr<Region> owner(own);
            const std::lock_guard returning(mutex_);
            std::swap(idle_, *own);
          }};
}

}  // namespace headrace::engine
