#include "model/lazy_verifier.hpp"

#include "model/jobs.hpp"

namespace headrace::model {

void LazyVerifier::verify(std::size_t tensor) {
  if (is_verified(tensor)) return;
  const std::size_t end = end_of_batch(tensor);
  try {
    verify_range(tensor, end);
  } catch (const Error&) {
    if (end == tensor + 1) throw;
    verified_bytes_ = 0;
    verify_range(tensor, tensor + 1);  // the damage may lie in another tensor of the batch
  }
}

std::size_t LazyVerifier::end_of_batch(std::size_t first) const {
  constexpr std::uint64_t max_extra_bytes = 256 * MiB;
  std::uint64_t room = std::min<std::uint64_t>(verified_bytes_, max_extra_bytes);
  std::size_t end = first + 1;
  for (; end < is_verified_.size() && !is_verified(end); ++end) {
    const std::uint64_t bytes = model_.tensors()[end].bytes();
    if (bytes > room) break;
    room -= bytes;
  }
  return end;
}

void LazyVerifier::verify_range(std::size_t first, std::size_t end) {
  verified_bytes_ += verify_model(model_, {}, true, {first, end}).bytes;
  for (std::size_t tensor = first; tensor < end; ++tensor) is_verified_[tensor] = true;
}

}  // namespace headrace::model
