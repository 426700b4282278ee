#include "exchange.hpp"

#include <nanobind/ndarray.h>

#include <array>

namespace headrace::python {
namespace {

namespace nb = nanobind;

// DLPackExchangeAPI, of major version 1.
struct Api {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* earlier;
  std::array<void*, 3> unused_calls;
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** stream);
};

// The GIL guards both. The type is never released, and its table lives as long as the process.
PyObject* trusted_type = nullptr;
const Api* api = nullptr;

// The tensor's size in bytes, or 0 unless it is contiguous.
std::uint64_t dense_bytes(const nb::dlpack::dltensor& tensor) {
  std::int64_t elements = 1;
  for (std::int32_t d = tensor.ndim; d-- > 0; elements *= tensor.shape[d]) {
    if (tensor.strides != nullptr && tensor.shape[d] > 1 && tensor.strides[d] != elements) return 0;
  }
  return static_cast<std::uint64_t>(elements) * (tensor.dtype.bits * tensor.dtype.lanes / 8U);
}

// A view of freed storage has its offset for an address.
bool may_lack_storage(const nb::dlpack::dltensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data) < std::uintptr_t{1} << 36U;
}

// DLPack does not mark PyTorch's lazily conjugated or negated views. Calling is_neg releases the
// GIL, which is slow when other threads are busy, so it is skipped for integers.
bool may_be_lazy(nb::handle buffer, const nb::dlpack::dltensor& tensor) {
  using Code = nb::dlpack::dtype_code;
  const auto code = static_cast<Code>(tensor.dtype.code);
  if (code == Code::Int || code == Code::UInt) return false;
  return code == Code::Complex || nb::cast<bool>(buffer.attr("is_neg")());
}

}  // namespace

void trust_exchange_of(nb::handle type) {
  if (trusted_type != nullptr) return;
  trusted_type = type.inc_ref().ptr();
  constexpr const char* name = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return;
  const auto* offered = static_cast<const Api*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (offered->major_version == 1 && offered->describe != nullptr) api = offered;
}

std::optional<StreamedRegion> exchanged_memory(nb::handle buffer) {
  if (api == nullptr || buffer.type().ptr() != trusted_type) return std::nullopt;
  nb::dlpack::dltensor tensor;
  void* stream = nullptr;
  const auto on_gpu = [&] { return tensor.device.device_type == nb::device::cuda::value; };
  if (api->describe(buffer.ptr(), &tensor) != 0 ||
      (on_gpu() &&
       api->current_stream(tensor.device.device_type, tensor.device.device_id, &stream) != 0)) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::uint64_t size = dense_bytes(tensor);
  const bool is_reachable = on_gpu() || tensor.device.device_type == nb::device::cpu::value;
  if (size == 0 || !is_reachable || may_lack_storage(tensor) || may_be_lazy(buffer, tensor)) {
    return std::nullopt;
  }
  return StreamedRegion{{static_cast<std::byte*>(tensor.data) + tensor.byte_offset, size,
                         on_gpu() ? DeviceId::cuda(tensor.device.device_id) : DeviceId()},
                        reinterpret_cast<std::uintptr_t>(stream)};
}

}  // namespace headrace::python
