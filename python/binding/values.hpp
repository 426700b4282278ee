// Conversions between Headrace's values and Python's. They need the GIL unless they say otherwise.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "headrace/load.hpp"

namespace headrace::python {

namespace nb = nanobind;

/// (start, stop, step)
using SliceTuple =
    std::tuple<std::optional<std::int64_t>, std::optional<std::int64_t>, std::int64_t>;
/// (address of the first element, dtype, shape, strides in bytes, GPU or -1)
using ViewTuple = std::tuple<std::uintptr_t, std::string, Shape, std::vector<std::int64_t>, int>;
using InfoTuple = std::tuple<std::string, std::string, Shape>;
using Views = std::map<std::string, ViewTuple>;

template <class T>
T* from_address(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): Python has only ints
}

DType dtype_from(const std::string& name);
std::optional<DType> dtype_if_any(const std::optional<std::string>& name);
std::vector<Slice> slices_from(const std::vector<SliceTuple>& slices);
/// Paths come as bytes, since a file's name need not be UTF-8.
std::filesystem::path path_from(const nb::bytes& path);
Source source_from(const std::vector<nb::bytes>& paths);
/// The caller keeps the memory alive. These two need no GIL.
Tensor tensor_from(const ViewTuple& view);
std::map<std::string, Tensor> tensors_from(const Views& views);

std::vector<InfoTuple> info_tuples(const std::vector<TensorInfo>& tensors);
nb::bytes bytes_from(const std::string& text);
nb::str dtype_name(DType dtype);
nb::object shape_tuple(const Shape& shape);
/// An object with __dlpack__, which shares the tensor's memory.
nb::object dlpack_array(const Tensor& tensor);

}  // namespace headrace::python
