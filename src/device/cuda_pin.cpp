#include "cuda_pin.hpp"

#include "cuda_context.hpp"
#include "fail.hpp"
#include "refusal.hpp"

namespace headrace {
namespace {

HostRegistration register_on(int ordinal, const Landing& memory) {
  const OnGpu on_gpu(ordinal);
  const cudaError_t status =
      cudaHostRegister(memory.bytes.data(), memory.bytes.size(),
                       memory.is_mapping ? cudaHostRegisterReadOnly : cudaHostRegisterDefault);
  if (status == cudaSuccess) return {memory.bytes.data(), CudaDeleter{ordinal}};
  cudaGetLastError();
  const char* cause = cudaGetErrorString(status);
  if (memory.is_mapping) {
    throw Refusal({"mapping_refused",
                   fmt::format("CUDA cannot pin a file's pages in place ({}).", cause), ""});
  }
  throw Refusal({"pinning_refused",
                 fmt::format("CUDA cannot pin host memory ({}), so copies are slower.", cause),
                 "Raise the memlock limit with 'ulimit -l', or lower the option pinned_budget."});
}

class CudaPin final : public Pin {
 public:
  CudaPin(int ordinal, const Landing& memory) : registration_(register_on(ordinal, memory)) {}

 private:
  HostRegistration registration_;
};

}  // namespace

std::unique_ptr<Pin> pin_for_gpu(int ordinal, const Landing& memory) {
  return std::make_unique<CudaPin>(ordinal, memory);
}

}  // namespace headrace
