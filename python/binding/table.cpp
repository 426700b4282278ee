#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "allocator.hpp"
#include "headrace/table.hpp"
#include "held_transfer.hpp"
#include "module.hpp"
#include "table/row_memory.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

/// (the shape of a row, the stored dtype, the header's size)
using RawTuple = std::tuple<Shape, std::string, std::uint64_t>;

// Calls `method` of the table with tensors for the views, and without the GIL.
auto call_table(const Table& table, auto method, const ViewTuple& index,
                const std::vector<ViewTuple>& views, std::uintptr_t stream) {
  try {
    return without_gil([&] {
      std::vector<Tensor> rows(views.size());
      std::ranges::transform(views, rows.begin(), tensor_from);
      return (table.*method)(tensor_from(index), rows, from_address<void>(stream));
    });
  } catch (const table::IndexOutOfRange& error) {
    const nb::object kind = nb::module_::import_("headrace._errors").attr("BadIndexError");
    PyErr_SetString(kind.ptr(), error.what());
    throw nb::python_error();
  }
}

}  // namespace

void bind_table(nb::module_& module) {
  using Move = void (Table::*)(const Tensor&, std::span<const Tensor>, Stream) const;
  nb::class_<Table>(module, "Table")
      .def(
          "__init__",
          [](Table* self, const std::vector<nb::bytes>& paths,
             const std::optional<std::string>& name, const LoadOptions& request, bool is_writable,
             const std::optional<RawTuple>& raw) {
            const Source source = source_from(paths);
            TableOptions options{request, is_writable};
            if (raw) options.raw = {get<0>(*raw), dtype_from(get<1>(*raw)), get<2>(*raw)};
            new (self) Table(without_gil([&] { return Table(source, name, options); }));
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none())
      .def_static(
          "of_reader",
          [](const Reader& reader, std::string_view name, const LoadOptions& request) {
            return Table(reader, name, request);
          },
          nb::keep_alive<0, 1>())
      .def("info",
           [](const Table& self) {
             return nb::make_tuple(dtype_name(self.info().dtype), shape_tuple(self.info().shape));
           })
      // Returns the new tensor, and its view.
      .def("allocate",
           [](const Table& self, const Shape& shape) {
             const RunningJob running;
             const Tensor rows = self.allocate(shape);
             const ViewTuple view{reinterpret_cast<std::uintptr_t>(rows.memory.data),
                                  to_string(rows.dtype), rows.shape,
                                  table::dense_strides_of(rows.shape, rows.dtype),
                                  rows.memory.device.ordinal()};
             return nb::make_tuple(to_python(rows), view);
           })
      .def("move",
           [](const Table& self, bool writes, const ViewTuple& index,
              const std::vector<ViewTuple>& rows, std::uintptr_t stream) {
             call_table(self, writes ? &Table::scatter : static_cast<Move>(&Table::gather), index,
                        rows, stream);
           })
      .def("gather_ordered",
           [](const Table& self, const ViewTuple& index, const std::vector<ViewTuple>& rows,
              std::uintptr_t stream, nb::object owners) {
             return HeldTransfer(std::move(owners),
                                 call_table(self, &Table::gather_ordered, index, rows, stream));
           })
      .def("sync", &Table::sync, releases_gil)
      .def("report", &Table::report);
}

}  // namespace headrace::python
