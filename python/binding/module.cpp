// headrace._native, whose types are in _native.pyi. The package checks arguments before they
// come here.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "allocator.hpp"
#include "credentials.hpp"
#include "dataset.hpp"
#include "file.hpp"
#include "headrace/detail/memory.hpp"
#include "headrace/detail/objects.hpp"
#include "headrace/headrace.hpp"
#include "interpreter.hpp"
#include "parts.hpp"
#include "save.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

using Paths = std::vector<nb::bytes>;

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  const auto raise = [](const Error& error) {
    const nb::object made =
        nb::module_::import_("headrace._errors")
            .attr("from_native")(error.kind(), error.what(), error.system_error());
    PyErr_SetObject(made.type().ptr(), made.ptr());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise(error);
  } catch (const std::bad_alloc&) {
    raise(detail::out_of_host_memory(""));
  }
}

void bind_engine(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def("set", &Options::set)
      .def("set_credentials", [](Options& self, nb::object callback) {
        self.credentials = credentials_from(std::move(callback));
      });
  nb::class_<Engine>(module, "Engine").def(nb::init<const Options&>());
}

void bind_request(nb::module_& module) {
  nb::enum_<Verify>(module, "Verify")
      .value("automatic", Verify::automatic)
      .value("always", Verify::always)
      .value("never", Verify::never);
  nb::class_<LoadOptions>(module, "Request")
      .def("__init__",
           [](LoadOptions* self) {
             new (self)
                 LoadOptions{.progress = [](std::uint64_t, std::uint64_t) { check_interrupts(); }};
           })
      .def_rw("names", &LoadOptions::names)
      .def_rw("filter", &LoadOptions::filter)
      .def_rw("verify", &LoadOptions::verify)
      .def_rw("engine", &LoadOptions::engine)
      .def("require",
           [](LoadOptions& self, std::string_view route) { self.require = parse_route(route); })
      .def("convert_to",
           [](LoadOptions& self, const std::string& dtype) { self.dtype = dtype_from(dtype); })
      .def("order_after", [](LoadOptions& self,
                             std::uintptr_t stream) { self.stream = from_address<void>(stream); })
      .def("slice",
           [](LoadOptions& self, const std::string& name, const std::vector<SliceTuple>& slices) {
             self.slices[name] = slices_from(slices);
           })
      .def("allocate_with", [](LoadOptions& self, nb::object framework, int ordinal) {
        self.device = DeviceId::from_ordinal(ordinal);
        self.allocator = std::make_shared<FrameworkAllocator>(std::move(framework),
                                                              DeviceId::from_ordinal(ordinal));
      });
}

void bind_jobs(nb::module_& module) {
  module.def("load", [](const Paths& paths, const LoadOptions& request, const nb::dict& tensors) {
    const Source source = source_from(paths);
    const Loaded loaded = without_gil([&] { return load(source, request); });
    for (const auto& [name, tensor] : loaded.tensors) tensors[nb::cast(name)] = to_python(tensor);
    return nb::make_tuple(loaded.metadata, loaded.report.to_json());
  });
  module.def("load_into", [](const Views& views, const Paths& paths, const LoadOptions& request,
                             bool strict) {
    const Source source = source_from(paths);
    return without_gil([&] { return load_into(tensors_from(views), source, request, strict); })
        .to_json();
  });
}

void bind_reader(nb::module_& module) {
  nb::class_<Reader>(module, "Reader")
      .def("__init__",
           [](Reader* self, const Paths& paths, const LoadOptions& request) {
             const Source source = source_from(paths);
             new (self) Reader(without_gil([&] { return Reader(source, request); }));
           })
      .def("names",
           [](const Reader& self) {
             nb::list names;
             for (const TensorInfo& tensor : self.tensors()) names.append(tensor.name);
             return names;
           })
      .def("info",
           [](const Reader& self, std::string_view name) {
             const TensorInfo& tensor = self.info(name);
             return nb::make_tuple(dtype_name(tensor.dtype), tensor.shape);
           })
      .def("metadata", &Reader::metadata)
      .def("report", [](const Reader& self) { return self.report().to_json(); })
      .def("read", [](Reader& self, std::string_view name, const std::vector<SliceTuple>& slices,
                      std::uintptr_t stream) {
        return to_python(without_gil(
            [&] { return self.get_slice(name, slices_from(slices), from_address<void>(stream)); }));
      });
}

void bind(nb::module_& module) {
  // Objects that a daemon thread still holds at exit are not leaks.
  nb::set_leak_warnings(false);
  nb::enum_<ErrorKind>(module, "ErrorKind")
      .value("not_found", ErrorKind::not_found)
      .value("storage", ErrorKind::storage)
      .value("format", ErrorKind::format)
      .value("argument", ErrorKind::argument)
      .value("mismatch", ErrorKind::mismatch)
      .value("out_of_memory", ErrorKind::out_of_memory)
      .value("route", ErrorKind::route)
      .value("device", ErrorKind::device)
      .value("checksum", ErrorKind::checksum);
  nb::register_exception_translator(translate);
  watch_for_exit();
  lend_credential_libraries();
  module.def("version", version);

  module.def("stats", [] {
    const Stats now = without_gil(stats);
    return nb::make_tuple(now.to_json(), now.to_prometheus());
  });
  module.def("doctor", [](const nb::bytes& path, const nb::bytes& command) {
    const DoctorOptions options{.command = path_from(command), .poll = check_interrupts};
    const auto subject = path_from(path);
    return without_gil([&] { return doctor(subject, options); }).to_json();
  });
  module.def("shown", [](const nb::bytes& location) {
    const std::string name = detail::name_to_show(path_from(location));
    return nb::bytes(name.data(), name.size());
  });
  module.def("inside", [](const nb::bytes& folder, const nb::bytes& name) {
    const std::string path = detail::path_inside(path_from(folder), path_from(name).native());
    return nb::bytes(path.data(), path.size());
  });
  module.def("host_memory_limit", detail::host_memory_limit);
  module.def("parse_device", [](std::string_view name) { return DeviceId::parse(name).ordinal(); });
  bind_engine(module);
  bind_request(module);
  bind_jobs(module);
  bind_reader(module);
  bind_parts(module);
  bind_dataset(module);
  bind_file(module);
  bind_save(module);
}

}  // namespace
}  // namespace headrace::python

NB_MODULE(_native, module) {
  headrace::python::bind(module);
}  // NOLINT(performance-unnecessary-value-param)
