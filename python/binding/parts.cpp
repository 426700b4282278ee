#include "parts.hpp"

#include <algorithm>

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "allocator.hpp"
#include "headrace/detail/parts.hpp"
#include "headrace/detail/pretrained.hpp"
#include "interpreter.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

using detail::Cutout;
using detail::Filling;
using detail::OpenSource;

/// (name, dtype, box)
using CutoutTuples = std::vector<std::tuple<std::string, std::string, std::vector<SliceTuple>>>;

std::vector<Cutout> cutouts_from(const CutoutTuples& tuples) {
  std::vector<Cutout> cutouts;
  for (const auto& [name, dtype, box] : tuples)
    cutouts.push_back({{name, dtype_from(dtype)}, slices_from(box)});
  return cutouts;
}

CutoutTuples tuples_of(const std::vector<Cutout>& cutouts) {
  CutoutTuples tuples;
  for (const auto& [result, box] : cutouts) {
    auto& slices = std::get<2>(tuples.emplace_back(result.name, to_string(result.dtype), 0));
    for (const auto& [start, stop, step] : box) slices.emplace_back(start, stop, step);
  }
  return tuples;
}

void bind_filling(nb::module_& module) {
  nb::class_<Filling>(module, "Filling")
      .def("ends_within",
           [](const Filling& self, std::int64_t milliseconds) {
             return without_gil(
                 [&] { return self.ends_within(std::chrono::milliseconds(milliseconds)); });
           })
      .def("wait", [](const Filling& self) { without_gil([&] { self.wait(); }); })
      .def("cancel", [](const Filling& self) { without_gil([&] { self.cancel(); }); })
      .def("take", [](const Filling& self, std::size_t cutout) {
        return to_python(without_gil([&] { return self.take(cutout); }));
      });
}

void bind_description(nb::class_<OpenSource>& source) {
  source.def("tensors", [](const OpenSource& self) { return info_tuples(self.tensors()); })
      .def("metadata", &OpenSource::metadata)
      .def("fingerprint",
           [](const OpenSource& self) { return without_gil([&] { return self.fingerprint(); }); })
      .def("report", [](const OpenSource& self) { return self.report().to_json(); });
}

void bind_reading(nb::class_<OpenSource>& source) {
  source
      .def("select",
           [](const OpenSource& self, const LoadOptions& request) {
             return tuples_of(without_gil([&] { return self.select(request); }));
           })
      .def("match",
           [](const OpenSource& self, const Views& views, const LoadOptions& request, bool strict) {
             const auto matched =
                 without_gil([&] { return self.match(tensors_from(views), request, strict); });
             return nb::make_tuple(tuples_of(matched.cutouts), matched.missing, matched.unexpected);
           })
      .def("fill",
           [](const OpenSource& self, const Views& views, const LoadOptions& request) {
             return without_gil([&] { return self.fill(tensors_from(views), request); }).to_json();
           })
      .def("start_new",
           [](const OpenSource& self, const CutoutTuples& cutouts, const LoadOptions& request) {
             return without_gil([&] { return self.start(cutouts_from(cutouts), request); });
           })
      // The last argument owns the targets, and is released after the Filling has drained.
      .def(
          "start_into",
          [](const OpenSource& self, const CutoutTuples& cutouts,
             const std::vector<ViewTuple>& views, const LoadOptions& request,
             nb::handle /*owner*/) {
            std::vector<Tensor> targets(views.size());
            std::ranges::transform(views, targets.begin(), tensor_from);
            return without_gil(
                [&] { return self.start(cutouts_from(cutouts), targets, request.stream); });
          },
          nb::keep_alive<0, 5>());
}

void bind_pretrained_folder(nb::module_& module) {
  using detail::PretrainedFolder;
  nb::class_<PretrainedFolder>(module, "PretrainedFolder")
      .def("__init__",
           [](PretrainedFolder* self, const nb::bytes& location, const LoadOptions& request) {
             const auto path = path_from(location);
             new (self)
                 PretrainedFolder(without_gil([&] { return PretrainedFolder(path, request); }));
           })
      .def("read",
           [](const PretrainedFolder& self, const std::string& name) -> nb::object {
             const auto text = without_gil([&] { return self.read(name); });
             return text ? nb::object(nb::bytes(text->data(), text->size())) : nb::none();
           })
      .def(
          "weights",
          [](const PretrainedFolder& self, const std::optional<std::string>& configured) {
            const std::string path = without_gil([&] { return self.weights(configured); });
            return nb::bytes(path.data(), path.size());
          },
          nb::arg().none());
}

}  // namespace

void bind_parts(nb::module_& module) {
  module.def("bit_width", [](const std::string& dtype) { return bit_width(dtype_from(dtype)); });
  bind_filling(module);
  bind_pretrained_folder(module);
  nb::class_<OpenSource> source(module, "OpenSource");
  source.def("__init__",
             [](OpenSource* self, const std::vector<nb::bytes>& paths, LoadOptions request) {
               const Source given = source_from(paths);
               // These two hold Python's objects, and only `select` and `start_new` use them.
               request.filter = nullptr;
               request.allocator = nullptr;
               new (self) OpenSource(without_gil([&] { return OpenSource(given, request); }));
             });
  bind_description(source);
  bind_reading(source);
}

}  // namespace headrace::python
