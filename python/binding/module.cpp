// headrace._native, whose types are in _native.pyi. The package checks arguments before they
// come here.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "allocator.hpp"
#include "credentials.hpp"
#include "headrace/headrace.hpp"
#include "interpreter.hpp"
#include "module.hpp"
#include "storage/location.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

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
           [](LoadOptions* self) { new (self) LoadOptions{.progress = report_progress}; })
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
        self.allocator = framework_allocator(std::move(framework), *self.device);
      });
}

void bind(nb::module_& module) {
  // Objects that a daemon thread still holds at exit are not leaks.
  nb::set_leak_warnings(false);
  bind_errors(module);
  bind_reports(module);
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
  module.def("redacted", [](const nb::bytes& location) {
    return bytes_from(storage::Location::redact(path_from(location).native()));
  });
  module.def("check_writable", [](const nb::bytes& location) {
    const auto parsed = storage::Location::parse(path_from(location));
    without_gil([&] { parsed.check_writable(); });
  });
  module.def("inside", [](const nb::bytes& folder, const nb::bytes& name) {
    return bytes_from(
        (storage::Location::from_text(path_from(folder)) / path_from(name).native()).text());
  });
  module.def("parse_device", [](std::string_view name) { return DeviceId::parse(name).ordinal(); });
  bind_engine(module);
  bind_request(module);
  bind_model(module);
  bind_dataset(module);
  bind_file(module);
  bind_table(module);
  bind_save(module);
  bind_hooks(module);
  bind_methods(module);
}

}  // namespace
}  // namespace headrace::python

NB_MODULE(_native, module) {
  headrace::python::bind(module);
}  // NOLINT(performance-unnecessary-value-param)
