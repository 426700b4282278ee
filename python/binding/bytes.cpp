#include "bytes.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "checkpoint/save.hpp"
#include "interpreter.hpp"
#include "model/model_reader.hpp"
#include "storage/memory_store.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

std::unique_ptr<model::ModelReader> open_bytes(const nb::bytes& data, const LoadOptions& request) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a reader never writes to its store
  const auto bytes =
      std::as_writable_bytes(std::span(const_cast<char*>(data.c_str()), data.size()));
  auto store = std::make_unique<storage::MemoryStore>(device::BufferView{bytes}, "(bytes)");
  return without_gil(
      [&] { return std::make_unique<model::ModelReader>(std::move(store), request); });
}

// The pipeline writes straight into the new object, which nothing else can see yet.
nb::object save_bytes(const Views& views, const SaveOptions& request) {
  nb::object data;
  const auto allocate = [&data](std::uint64_t size) {
    const nb::gil_scoped_acquire held;
    data = nb::steal(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
    if (!data.is_valid()) {
      PyErr_Clear();
      throw std::bad_alloc();
    }
    return std::as_writable_bytes(std::span(PyBytes_AsString(data.ptr()), size));
  };
  const Report report = without_gil(
      [&] { return checkpoint::save_to_memory(tensors_from(views), allocate, request); });
  return nb::make_tuple(data, report);
}

}  // namespace

void bind_bytes(nb::module_& module) {
  module.def("open_bytes", open_bytes, nb::keep_alive<0, 1>());
  module.def("save_bytes", save_bytes);
}

}  // namespace headrace::python
