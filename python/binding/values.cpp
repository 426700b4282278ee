#include "values.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>

#include "headrace/error.hpp"

namespace headrace::python {
namespace {

// DLPack's DLDataTypeCode.
std::uint8_t dlpack_code(DType dtype) {
  switch (dtype) {
    case DType::i8:
    case DType::i16:
    case DType::i32:
    case DType::i64:
      return 0;
    case DType::u8:
    case DType::u16:
    case DType::u32:
    case DType::u64:
      return 1;
    case DType::f16:
    case DType::f32:
    case DType::f64:
      return 2;
    case DType::bf16:
      return 4;
    case DType::c64:
      return 5;
    case DType::boolean:
      return 6;
    case DType::f8_e4m3:
      return 10;
    case DType::f8_e4m3fnuz:
      return 11;
    case DType::f8_e5m2:
      return 12;
    case DType::f8_e5m2fnuz:
      return 13;
    case DType::f8_e8m0:
      return 14;
    default:
      throw Error(ErrorKind::argument, "a sub-byte dtype cannot be handed over by DLPack");
  }
}

}  // namespace

Tensor tensor_from(const ViewTuple& view) {
  const auto& [address, name, shape, strides, ordinal] = view;
  const DType dtype = dtype_from(name);
  const unsigned bits = bit_width(dtype);
  std::int64_t low = 0;
  std::int64_t high = std::max(1U, bits / 8);
  for (std::size_t d = 0; d < shape.size(); ++d) {
    const std::uint64_t size = bits < 8 && d + 1 == shape.size() ? shape[d] * bits / 8 : shape[d];
    if (size > 1)
      (strides.at(d) < 0 ? low : high) += strides.at(d) * static_cast<std::int64_t>(size - 1);
  }
  const auto below = static_cast<std::uint64_t>(-low);
  const Region memory{from_address<std::byte>(address - below),
                      static_cast<std::uint64_t>(high - low), DeviceId::from_ordinal(ordinal),
                      nullptr};
  return {dtype, shape, memory, strides, below};
}

DType dtype_from(const std::string& name) {
  if (const auto dtype = find_dtype(name)) return *dtype;
  throw Error(ErrorKind::argument, "unknown dtype '" + name + "'");
}

std::optional<DType> dtype_if_any(const std::optional<std::string>& name) {
  return name ? std::optional(dtype_from(*name)) : std::nullopt;
}

std::vector<Slice> slices_from(const std::vector<SliceTuple>& slices) {
  std::vector<Slice> result;
  result.reserve(slices.size());
  for (const auto& [start, stop, step] : slices) result.push_back({start, stop, step});
  return result;
}

std::filesystem::path path_from(const nb::bytes& path) {
  return std::string(path.c_str(), path.size());
}

Source source_from(const std::vector<nb::bytes>& paths) {
  std::vector<std::filesystem::path> result;
  result.reserve(paths.size());
  for (const nb::bytes& path : paths) result.push_back(path_from(path));
  return result;
}

std::map<std::string, Tensor> tensors_from(const Views& views) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, view] : views)
    tensors.emplace_hint(tensors.end(), name, tensor_from(view));
  return tensors;
}

std::vector<InfoTuple> info_tuples(const std::vector<TensorInfo>& tensors) {
  std::vector<InfoTuple> infos;
  infos.reserve(tensors.size());
  for (const auto& [name, dtype, shape] : tensors)
    infos.emplace_back(name, to_string(dtype), shape);
  return infos;
}

nb::bytes bytes_from(const std::string& text) { return nb::bytes(text.data(), text.size()); }

nb::str dtype_name(DType dtype) {
  const std::string_view name = to_string(dtype);
  return nb::str(name.data(), name.size());
}

nb::object shape_tuple(const Shape& shape) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(shape)));
  if (!tuple.is_valid()) throw nb::python_error();
  Py_ssize_t index = 0;
  for (const std::uint64_t size : shape)
    PyTuple_SetItem(tuple.ptr(), index++, nb::int_(size).release().ptr());
  return tuple;
}

nb::object dlpack_array(const Tensor& tensor) {
  using Owner = std::shared_ptr<void>;
  const Region& memory = tensor.memory;
  const nb::dlpack::dtype dtype{dlpack_code(tensor.dtype),
                                static_cast<std::uint8_t>(bit_width(tensor.dtype)), 1};
  const nb::capsule owner(new Owner(memory.owner),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  const int device_type =
      memory.device.is_host() ? nb::device::cpu::value : nb::device::cuda::value;
  return nb::cast(nb::ndarray<nb::array_api>(memory.data, tensor.shape.size(), tensor.shape.data(),
                                             owner, nullptr, dtype, device_type,
                                             std::max(0, memory.device.ordinal())));
}

}  // namespace headrace::python
