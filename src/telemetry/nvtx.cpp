#include "nvtx.hpp"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

namespace headrace {
namespace {

nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("Headrace");
  return handle;
}

}  // namespace

std::uint64_t start_nvtx_range(const char* name) {
  nvtxEventAttributes_t event{};
  event.version = NVTX_VERSION;
  event.size = sizeof event;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name;
  return nvtxDomainRangeStartEx(domain(), &event);
}

void end_nvtx_range(std::uint64_t range) { nvtxDomainRangeEnd(domain(), range); }

}  // namespace headrace
#else
namespace headrace {

std::uint64_t start_nvtx_range(const char* /*name*/) { return 0; }
void end_nvtx_range(std::uint64_t /*range*/) {}

}  // namespace headrace
#endif
