#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "allocator.hpp"
#include "dataset/shard_list.hpp"
#include "engine/runtime.hpp"
#include "headrace/dataset.hpp"
#include "interpreter.hpp"
#include "module.hpp"
#include "util/glob.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

using Name = std::optional<std::string>;

void bind_options(nb::module_& module) {
  nb::class_<DatasetOptions>(module, "DatasetOptions")
      .def(nb::init<>())
      .def_rw("shuffle", &DatasetOptions::shuffle)
      .def_rw("seed", &DatasetOptions::seed)
      .def_rw("rank", &DatasetOptions::rank)
      .def_rw("world_size", &DatasetOptions::world_size)
      .def_rw("drop_last", &DatasetOptions::drop_last)
      .def_rw("largest_batch", &DatasetOptions::largest_batch)
      .def_rw("shuffle_block_bytes", &DatasetOptions::shuffle_block_bytes)
      .def_rw("shuffle_window_bytes", &DatasetOptions::shuffle_window_bytes)
      .def_rw("weights", &DatasetOptions::weights)
      .def_rw("documents", &DatasetOptions::documents)
      .def_rw("end_token", &DatasetOptions::end_token)
      .def_rw("memory_budget", &DatasetOptions::memory_budget)
      .def(
          "cut",
          [](DatasetOptions& self, const Shape& shape, const Name& dtype, std::uint64_t header,
             std::uint64_t overlap, bool drop_partial) {
            self.cut = {shape, dtype_if_any(dtype), header, overlap, drop_partial};
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def(
          "convert",
          [](DatasetOptions& self, const Name& field, const Name& dtype,
             const std::vector<float>& mean, const std::vector<float>& deviation,
             std::optional<std::int64_t> axis) {
            (field ? self.conversions[*field] : self.conversion) = {dtype_if_any(dtype), mean,
                                                                    deviation, axis};
          },
          nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none());
}

void open(Dataset* self, const std::vector<nb::bytes>& paths, std::uint64_t batch,
          DatasetOptions options, const LoadOptions& request) {
  const Source shards = source_from(paths);
  options.device = request.device;
  options.verify = request.verify;
  options.require = request.require;
  options.engine = request.engine;
  options.allocator = request.allocator;
  new (self) Dataset(without_gil([&] { return Dataset(shards, batch, options); }));
}

}  // namespace

void bind_dataset(nb::module_& module) {
  bind_options(module);
  module.def("matches_glob", matches_glob);
  module.def("list_shards", [](const std::vector<nb::bytes>& paths, const LoadOptions& request) {
    const Source source = source_from(paths);
    const Engine engine = engine::engine_or_shared(request.engine);
    const dataset::ShardList list = without_gil(
        [&] { return dataset::list_shards(source, true, Runtime::of(engine).storage()); });
    nb::list files;
    for (const storage::Location& file : list.files) files.append(bytes_from(file.text()));
    return files;
  });
  nb::class_<Dataset>(module, "Dataset")
      .def("__init__", open)
      .def("names",
           [](const Dataset& self) {
             nb::list names;
             for (const TensorInfo& field : self.fields()) names.append(field.name);
             return names;
           })
      .def("batches", &Dataset::batches)
      .def("next",
           [](Dataset& self, std::uintptr_t stream) {
             nb::list batch;
             for (const Tensor& tensor :
                  without_gil([&] { return self.next(from_address<void>(stream)); })) {
               batch.append(tensor.shape.empty()  // only max_seqlen is a scalar
                                ? nb::int_(*reinterpret_cast<std::int64_t*>(tensor.memory.data))
                                : to_python(tensor));
             }
             return batch;
           })
      .def("stop", &Dataset::stop, releases_gil)
      .def("set_epoch", &Dataset::set_epoch, releases_gil)
      .def("rewind", &Dataset::rewind, releases_gil)
      .def("set_group", &Dataset::set_group, releases_gil)
      .def("set_worker", &Dataset::set_worker, releases_gil)
      .def("follow_workers", &Dataset::follow_workers, releases_gil)
      .def("load_state_dict", &Dataset::load_state_dict, releases_gil)
      .def("check_state_dict", &Dataset::check_state_dict, releases_gil)
      .def("state_dict", &Dataset::state_dict)
      .def("report", &Dataset::report);
}

}  // namespace headrace::python
