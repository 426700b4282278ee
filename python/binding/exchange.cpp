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

// The GIL guards both. The type is kept for good, and its table lives as long as the process.
PyObject* trusted_type = nullptr;
const Api* api = nullptr;

// 0 unless it is contiguous.
std::uint64_t dense_bytes(const nb::dlpack::dltensor& tensor) {
  std::int64_t elements = 1;
  for (std::int32_t d = tensor.ndim; d-- > 0; elements *= tensor.shape[d]) {
    if (tensor.strides != nullptr && tensor.shape[d] > 1 && tensor.strides[d] != elements) return 0;
  }
  return static_cast<std::uint64_t>(elements) * (tensor.dtype.bits * tensor.dtype.lanes / 8U);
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
  // DLPack does not tell a conjugated or negated view; see headrace/_buffers.py.
  const bool may_be_view =
      size <= 8 || tensor.dtype.code == static_cast<std::uint8_t>(nb::dlpack::dtype_code::Complex);
  const bool is_reachable = on_gpu() || tensor.device.device_type == nb::device::cpu::value;
  if (may_be_view || !is_reachable || tensor.data == nullptr) return std::nullopt;
  return StreamedRegion{{static_cast<std::byte*>(tensor.data) + tensor.byte_offset, size,
                         on_gpu() ? DeviceId::cuda(tensor.device.device_id) : DeviceId()},
                        reinterpret_cast<std::uintptr_t>(stream)};
}

}  // namespace headrace::python
