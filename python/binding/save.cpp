#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bytes.hpp"
#include "checkpoint/ranks.hpp"
#include "checkpoint/save.hpp"
#include "checkpoint/save_queue.hpp"
#include "codec/compressor.hpp"
#include "headrace/headrace.hpp"
#include "interpreter.hpp"
#include "module.hpp"
#include "util/text.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

using checkpoint::HeldSnapshot;

storage::Location parse_location_bytes(const nb::bytes& text) {
  return storage::Location::parse(path_from(text));
}

void bind_save_request(nb::module_& module) {
  nb::class_<SaveOptions>(module, "SaveRequest")
      .def("__init__",
           [](SaveOptions* self) { new (self) SaveOptions{.progress = report_progress}; })
      .def_rw("metadata", &SaveOptions::metadata)
      .def_rw("max_shard_size", &SaveOptions::max_shard_size)
      .def_rw("engine", &SaveOptions::engine)
      .def("require",
           [](SaveOptions& self, std::string_view route) { self.require = parse_route(route); })
      .def("pack",
           [](SaveOptions& self, std::string_view name) {
             self.codec = parse_codec(name);
             codec::check_writable(*self.codec, "codec");
           })
      .def("never_poll", [](SaveOptions& self) { self.progress = [](auto...) {}; })
      .def("order_after", [](SaveOptions& self, std::uintptr_t stream) {
        self.stream = from_address<void>(stream);
      });
  module.def("parse_bytes", parse_bytes);
  module.def("set_progress_callback", set_progress_callback);
}

template <class Start>
auto save_binding(Start start) {
  return [start](const Views& views, const nb::bytes& bytes, const SaveOptions& request) {
    const auto path = path_from(bytes);
    return without_gil([&] { return start(tensors_from(views), path, request); });
  };
}

void bind_saves(nb::module_& module) {
  nb::class_<Save>(module, "Save")
      .def("done", &Save::done)
      .def("mark_seen", [](const Save& self) { PendingSave::of(self).is_error_seen = true; })
      .def("wait_staged",
           [](const Save& self, bool is_interruptible) {
             without_gil([&] {
               if (is_interruptible) return self.wait_staged();
               const auto scope = CancelScope::uninterruptible();
               self.wait_staged();
             });
           })
      .def("result",
           [](const Save& self) {
             const PendingSave& pending = PendingSave::of(self);
             const auto poll = [&] { report_progress(pending.bytes_written(), pending.bytes); };
             return without_gil([&] { return self.result(poll); });
           })
      .def("ends_with_unseen_error", checkpoint::ends_with_unseen_error, releases_gil);
  module.def("finish_saves", checkpoint::finish_saves, releases_gil);
  module.def("record_failed_save", [](const nb::bytes& message) {
    return checkpoint::record_failed_save({message.c_str(), message.size()});
  });
  module.def("save", save_binding(save));
  module.def("save_async", save_binding(save_async));
}

void bind_ranks(nb::module_& module) {
  nb::class_<HeldSnapshot>(module, "HeldSnapshot")
      .def("__init__",
           [](HeldSnapshot* self, const Views& views, const SaveOptions& request) {
             without_gil([&] { new (self) HeldSnapshot(tensors_from(views), request); });
           })
      .def("is_whole", &HeldSnapshot::is_whole)
      .def("save", [](HeldSnapshot& self, const std::map<std::string, std::string>& keys,
                      const nb::bytes& text, const SaveOptions& request) {
        const storage::Location file = parse_location_bytes(text);
        return without_gil([&] { return self.save(keys, file, request); });
      });
  module.def("check_vacant",
             [](const nb::bytes& text, bool overwrites, const SaveOptions& request) {
               const checkpoint::RankFolder folder{parse_location_bytes(text), overwrites};
               without_gil([&] { checkpoint::check_vacant(folder, request.engine); });
             });
  module.def("find_manifest", [](const nb::bytes& text, const LoadOptions& request) {
    const storage::Location source = parse_location_bytes(text);
    const auto found =
        without_gil([&] { return checkpoint::find_manifest(source, request.engine); });
    return found ? std::optional(bytes_from(found->text())) : std::nullopt;
  });
  module.def("new_rank_file", [](const nb::bytes& text, const SaveOptions& request) {
    const storage::Location folder = parse_location_bytes(text);
    return bytes_from(
        without_gil([&] { return checkpoint::new_rank_file(folder, request); }).text());
  });
  module.def("commit_ranks",
             [](const nb::bytes& text, bool overwrites, const std::vector<std::string>& files,
                const std::vector<InfoTuple>& infos, const SaveOptions& request) {
               const checkpoint::RankFolder folder{parse_location_bytes(text), overwrites};
               std::vector<TensorInfo> tensors;
               tensors.reserve(infos.size());
               for (const auto& [name, dtype, shape] : infos)
                 tensors.push_back({name, dtype_from(dtype), shape});
               without_gil([&] { checkpoint::commit_ranks(folder, files, tensors, request); });
             });
}

}  // namespace

void bind_save(nb::module_& module) {
  bind_save_request(module);
  bind_saves(module);
  bind_checkpoints(module);
  bind_ranks(module);
  bind_bytes(module);
}

}  // namespace headrace::python
