#include "save.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "headrace/detail/saving.hpp"
#include "headrace/detail/sizes.hpp"
#include "headrace/headrace.hpp"
#include "interpreter.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

nb::bytes path_bytes(const std::filesystem::path& path) {
  return nb::bytes(path.c_str(), path.native().size());
}

void bind_request(nb::module_& module) {
  nb::class_<SaveOptions>(module, "SaveRequest")
      .def("__init__",
           [](SaveOptions* self) {
             new (self)
                 SaveOptions{.progress = [](std::uint64_t, std::uint64_t) { check_interrupts(); }};
           })
      .def_rw("metadata", &SaveOptions::metadata)
      .def_rw("max_shard_size", &SaveOptions::max_shard_size)
      .def_rw("engine", &SaveOptions::engine)
      .def("require",
           [](SaveOptions& self, std::string_view route) { self.require = parse_route(route); })
      .def("pack", [](SaveOptions& self, std::string_view name) { self.codec = parse_codec(name); })
      .def("order_after", [](SaveOptions& self, std::uintptr_t stream) {
        self.stream = from_address<void>(stream);
      });
  module.def("parse_bytes", parse_bytes);
}

template <class Start>
auto saving(Start start) {
  return [start](const Views& views, const nb::bytes& bytes, const SaveOptions& request) {
    const auto path = path_from(bytes);
    return without_gil([&] { return start(tensors_from(views), path, request); });
  };
}

void bind_saves(nb::module_& module) {
  nb::class_<Save>(module, "Save")
      .def("done", &Save::done)
      .def("mark_seen", detail::mark_seen)
      .def("wait_staged",
           [](const Save& self, bool answers_signals) {
             without_gil([&] { self.wait_staged(answers_signals ? check_interrupts : nullptr); });
           })
      .def("result",
           [](const Save& self) {
             return without_gil([&] { return self.result(check_interrupts); }).to_json();
           })
      .def("ends_unseen",
           [](const Save& self) { return without_gil([&] { return detail::ends_unseen(self); }); });
  module.def("finish_saves", [] { return without_gil(detail::finish_saves); });
  module.def("failed_save", [](const nb::bytes& message) {
    return detail::failed_save({message.c_str(), message.size()});
  });
  module.def("save", saving([](const auto&... all) { return save(all...).to_json(); }));
  module.def("save_async", saving(save_async));
}

void bind_checkpoints(nb::module_& module) {
  using namespace nb::literals;
  using detail::OpenStep;
  nb::class_<OpenStep>(module, "OpenStep")
      .def("checked",
           [](const OpenStep& self) {
             const Restored found = self.checked();
             return nb::make_tuple(found.step, path_bytes(found.folder), found.metadata,
                                   found.report.to_json());
           })
      .def("tensors", [](const OpenStep& self) { return info_tuples(self.tensors()); })
      .def("check_ranges",
           [](const OpenStep& self, const std::vector<std::pair<std::string, std::string>>& named,
              const LoadOptions& request) {
             std::vector<std::pair<std::string, DType>> dtypes;
             dtypes.reserve(named.size());
             for (const auto& [name, dtype] : named) dtypes.emplace_back(name, dtype_from(dtype));
             without_gil([&] { self.check_ranges(dtypes, request); });
           })
      .def("fill", [](const OpenStep& self, const Views& views, const LoadOptions& request) {
        return without_gil([&] { return self.fill(tensors_from(views), request); }).to_json();
      });
  nb::class_<Checkpoints>(module, "Checkpoints")
      .def(
          "__init__",
          [](Checkpoints* self, const nb::bytes& folder, std::optional<std::uint64_t> keep,
             const std::vector<nb::bytes>& drives) {
            new (self) Checkpoints(path_from(folder), {keep, source_from(drives).paths()});
          },
          "folder"_a, "keep"_a.none(), "drives"_a)
      .def(
          "steps",
          [](const Checkpoints& self, const std::optional<Engine>& engine) {
            return without_gil([&] { return self.steps(engine); });
          },
          "engine"_a.none())
      .def("save",
           [](const Checkpoints& self, std::uint64_t step, const Views& views,
              const SaveOptions& request) {
             return without_gil([&] { return self.save(step, tensors_from(views), request); });
           })
      .def(
          "find",
          [](const Checkpoints& self, std::optional<std::uint64_t> step,
             const LoadOptions& request) {
            return without_gil([&] { return OpenStep::find(self, step, request); });
          },
          "step"_a.none(), "request"_a);
}

void bind_ranks(nb::module_& module) {
  using detail::Staged;
  nb::class_<Staged>(module, "Staged")
      .def("__init__",
           [](Staged* self, const Views& views, const SaveOptions& request) {
             without_gil([&] { new (self) Staged(tensors_from(views), request); });
           })
      .def("is_whole", &Staged::is_whole)
      .def("save", [](Staged& self, const std::map<std::string, std::string>& keys,
                      const nb::bytes& bytes, const SaveOptions& request) {
        const auto path = path_from(bytes);
        return without_gil([&] { return self.save(keys, path, request); }).to_json();
      });
  module.def("refuse_occupied", [](const nb::bytes& bytes, const SaveOptions& request) {
    const auto folder = path_from(bytes);
    without_gil([&] { detail::refuse_occupied(folder, request.engine); });
  });
  module.def("find_manifest", [](const nb::bytes& bytes, const LoadOptions& request) {
    const auto location = path_from(bytes);
    const auto found = without_gil([&] { return detail::find_manifest(location, request.engine); });
    return found ? std::optional(path_bytes(*found)) : std::nullopt;
  });
  module.def("new_rank_file", [](const nb::bytes& bytes) {
    const auto folder = path_from(bytes);
    return path_bytes(without_gil([&] { return detail::new_rank_file(folder); }));
  });
  module.def("commit_ranks", [](const nb::bytes& bytes, const detail::RankFiles& files,
                                const std::vector<InfoTuple>& infos, const SaveOptions& request) {
    const auto folder = path_from(bytes);
    std::vector<TensorInfo> tensors;
    tensors.reserve(infos.size());
    for (const auto& [name, dtype, shape] : infos)
      tensors.push_back({name, dtype_from(dtype), shape});
    without_gil([&] { detail::commit_ranks(folder, files, tensors, request); });
  });
}

}  // namespace

void bind_save(nb::module_& module) {
  bind_request(module);
  bind_saves(module);
  bind_checkpoints(module);
  bind_ranks(module);
}

}  // namespace headrace::python
