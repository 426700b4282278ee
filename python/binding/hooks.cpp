// What the hooks of `headrace.enable()` need: copies, verification, bare saves and counters.
#include "telemetry/hooks.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <fstream>

#include "checkpoint/save.hpp"
#include "engine/host_copy.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/packed/packed.hpp"
#include "headrace/reader.hpp"
#include "interpreter.hpp"
#include "model/lazy_verifier.hpp"
#include "module.hpp"
#include "telemetry/run_record.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

/// (address, dtype)
using DenseTuple = std::tuple<std::uintptr_t, std::string>;

engine::DenseElements dense_from(const DenseTuple& elements) {
  return {from_address<std::byte>(std::get<0>(elements)), dtype_from(std::get<1>(elements))};
}

void copy_with_host(bool is_to_device, const DenseTuple& host, const DenseTuple& on_device,
                    std::uint64_t count, int ordinal, std::uintptr_t stream) {
  // As with PyTorch's own copy, no signal handler may see a tensor that is half copied.
  const auto scope = CancelScope::uninterruptible();
  const engine::HostCopy copy{is_to_device ? Direction::read : Direction::write,
                              dense_from(host),
                              dense_from(on_device),
                              count,
                              DeviceId::from_ordinal(ordinal),
                              from_address<void>(stream)};
  const Report report = engine::copy_with_host(Runtime::of(Engine::shared()), copy);
  telemetry::Recorder::shared().add(std::nullopt, copy.device, report);
}

void record_report(const Report& report, bool is_write, int ordinal) {
  telemetry::Recorder& recorder = telemetry::Recorder::shared();
  recorder.add(is_write ? Direction::write : Direction::read, DeviceId::from_ordinal(ordinal),
               report);
  for (const Reason& reason : report.not_direct) recorder.not_direct(reason);
}

void count_mapped(std::string_view hook, std::uint64_t bytes) {
  telemetry::count_served(hook, bytes, 0);
  record_report({.bytes = bytes, .routes = {{Route::mapped, bytes}}}, false, -1);
}

bool is_packed_file(const nb::bytes& path) {
  std::string start(format::sniff_size, '\0');
  std::ifstream file(path_from(path), std::ios::binary);
  start.resize(static_cast<std::size_t>(file.read(start.data(), std::ssize(start)).gcount()));
  return format::packed::looks_packed(start);
}

struct NamedVerifier {
  const model::ModelReader& model;
  model::LazyVerifier verifier{model};

  bool needs(std::string_view name) const {
    const auto tensor = model.find(name);
    return tensor && !verifier.is_verified(*tensor);
  }
};

}  // namespace

void bind_hooks(nb::module_& module) {
  module.def("copy_with_host", copy_with_host, releases_gil);
  module.def("count_served", telemetry::count_served);
  module.def("count_unserved", telemetry::count_unserved);
  module.def("count_mapped", count_mapped);
  module.def("record_report", record_report);
  module.attr("MANIFEST_NAME") = format::manifest_name;
  module.attr("PACKED_EXTENSION") = format::packed_extension;
  module.def("is_packed_file", is_packed_file);
  module.def("model_of", &Reader::model, nb::rv_policy::reference, nb::keep_alive<0, 1>());
  module.def("save_bare", [](const Views& views, const nb::bytes& bytes,
                             const SaveOptions& request) {
    const auto path = path_from(bytes);
    return without_gil([&] { return checkpoint::save_bare(tensors_from(views), path, request); });
  });
  nb::class_<NamedVerifier>(module, "LazyVerifier")
      .def(
          "__init__",
          [](NamedVerifier* self, const model::ModelReader& model) {
            new (self) NamedVerifier{model};
          },
          nb::keep_alive<1, 2>())
      .def("needs", &NamedVerifier::needs)
      .def("verify", [](NamedVerifier& self, std::string_view name) {
        if (self.needs(name)) without_gil([&] { self.verifier.verify(self.model.index_of(name)); });
      });
}

}  // namespace headrace::python
