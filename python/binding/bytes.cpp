#include "bytes.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "checkpoint/save.hpp"
#include "interpreter.hpp"
#include "model/model_reader.hpp"
#include "util/error.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

// A file's bytes in memory, which must outlive the store.
class BytesStore final : public storage::Store {
 public:
  explicit BytesStore(std::span<const std::byte> bytes)
      : bytes_(bytes), traits_{.name = "(bytes)", .size = bytes.size(), .in_memory = true} {}

  const storage::StoreTraits& traits() const override { return traits_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override {
    if (offset > bytes_.size() || out.size() > bytes_.size() - offset)
      fail(ErrorKind::format, "{}: is truncated", traits_.name);
    std::ranges::copy(bytes_.subspan(offset, out.size()), out.begin());
  }
  SharedReason dma_refusal(Direction /*direction*/) override {
    return share({{"host_memory", "Some bytes were copied from host memory, not storage.", ""}});
  }

 private:
  const std::span<const std::byte> bytes_;
  const storage::StoreTraits traits_;
};

std::unique_ptr<model::ModelReader> open_bytes(const nb::bytes& data, const LoadOptions& request) {
  const auto bytes = std::as_bytes(std::span(data.c_str(), data.size()));
  return without_gil([&] {
    return std::make_unique<model::ModelReader>(std::make_unique<BytesStore>(bytes), request);
  });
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
