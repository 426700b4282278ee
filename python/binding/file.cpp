#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "buffers.hpp"
#include "headrace/headrace.hpp"
#include "held_transfer.hpp"
#include "module.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

struct HeldRegistration {
  nb::object buffer;
  std::shared_ptr<void> registration;
};

HeldTransfer start(const File& file, bool writes, const nb::list& pairs, nb::handle memory_of,
                   std::optional<std::uintptr_t> stream, std::optional<std::string_view> require,
                   bool ordered) {
  const RunningJob running;  // finding the memory runs Python code
  const Ranges ranges(pairs, memory_of, !writes);
  TransferOptions options{from_address<void>(stream ? *stream : ranges.current_stream())};
  options.ordered = ordered;
  if (require) options.require = parse_route(*require);
  return {ranges.owners(), without_gil([&] {
            return writes ? file.writev(ranges.all(), options) : file.readv(ranges.all(), options);
          })};
}

}  // namespace

void bind_file(nb::module_& module) {
  using namespace nb::literals;
  bind_buffers(module);
  nb::enum_<OpenMode>(module, "OpenMode")
      .value("read", OpenMode::read)
      .value("create", OpenMode::create)
      .value("update", OpenMode::update);
  const nb::class_<HeldRegistration> registration(module, "Registration");
  nb::class_<HeldTransfer>(module, "Transfer")
      .def("counts", &HeldTransfer::counts)
      .def("done", &HeldTransfer::done)
      .def("has_succeeded", &HeldTransfer::has_succeeded)
      .def("cancel", &HeldTransfer::cancel)
      .def("wait", &HeldTransfer::wait)
      .def("report", &HeldTransfer::report);
  nb::class_<File>(module, "File")
      .def(
          "__init__",
          [](File* self, const nb::bytes& path, OpenMode mode,
             const std::optional<Engine>& engine) {
            const auto name = path_from(path);
            new (self) File(without_gil([&] { return File(name, mode, engine); }));
          },
          "path"_a, "mode"_a, "engine"_a.none())
      .def("size", &File::size)
      .def("sync", &File::sync, releases_gil)
      .def("start", start, "writes"_a, "pairs"_a, "memory_of"_a, "stream"_a.none(),
           "require"_a.none(), "ordered"_a)
      .def("register", [](const File& self, const nb::tuple& memory) {
        const Region region = region_from(memory);
        return HeldRegistration{memory, without_gil([&] { return self.register_buffer(region); })};
      });
}

}  // namespace headrace::python
