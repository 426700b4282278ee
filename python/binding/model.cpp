#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cerrno>

#include "allocator.hpp"
#include "format/torch/dcp.hpp"
#include "format/torch/unpickler.hpp"
#include "format/torch/zip.hpp"
#include "headrace/reader.hpp"
#include "interpreter.hpp"
#include "model/folder.hpp"
#include "model/jobs.hpp"
#include "model/matching.hpp"
#include "model/pending_read.hpp"
#include "model/prefetch.hpp"
#include "model/pretrained.hpp"
#include "module.hpp"
#include "util/error.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

using model::ModelReader;
using model::PendingRead;
using model::PretrainedFolder;
using model::Selection;
using SourcePaths = std::vector<nb::bytes>;
/// (name, the dtype that it becomes, a slice for each dimension), as _slices.py has them.
using TensorSliceTuples =
    std::vector<std::tuple<std::string, std::string, std::vector<SliceTuple>>>;
/// (name, dtype, shape, file number, offset, strides), as in IndexEntry.
using IndexTuples = std::vector<std::tuple<std::string, std::string, Shape, std::size_t,
                                           std::uint64_t, std::vector<std::uint64_t>>>;

Selection selection_from(const ModelReader& model, const TensorSliceTuples& tuples) {
  Selection selection;
  for (const auto& [name, dtype, box] : tuples)
    selection.add(model, model.index_of(name), slices_from(box), dtype_from(dtype));
  return selection;
}

// Every slice gets both its bounds.
void append_slice_tuples(TensorSliceTuples& tuples, Selection selection) {
  const auto bound = [](std::uint64_t index) { return static_cast<std::int64_t>(index); };
  for (std::size_t i = 0; i < selection.size(); ++i) {
    const TensorInfo& result = selection.results[i];
    auto& box = std::get<2>(tuples.emplace_back(result.name, to_string(result.dtype), 0));
    selection.subtensors[i].expand_ranges(result.shape);
    for (const auto& [start, count, step] : selection.subtensors[i].ranges) {
      const std::uint64_t stop = count == 0 ? start : start + (count - 1) * step + 1;
      box.emplace_back(bound(start), bound(stop), bound(step));
    }
  }
}

// With `only_readable`, a tensor that cannot be read is left out, and is no error.
TensorSliceTuples select_slices(const ModelReader& model, const LoadOptions& request,
                                bool only_readable) {
  model::check_cast_target(request.dtype);
  TensorSliceTuples tuples;
  append_slice_tuples(
      tuples, model::select_tensors(model, model::NameFilter(model, request), request,
                                    request.dtype, [=](const auto&) { return only_readable; }));
  return tuples;
}

// Returns the slices that `load_into` would read, in file order, and the missing and the unexpected
// names.
auto match_slices(const ModelReader& model, const Views& views, const LoadOptions& request,
                  bool strict) {
  model::Matching matching =
      model::match_targets(model, tensors_from(views), request,
                           strict ? model::AllowedMismatch::none : model::AllowedMismatch::any);
  TensorSliceTuples tuples;
  for (auto& [ordinal, each] : matching.by_device)
    append_slice_tuples(tuples, std::move(each.selection));
  std::ranges::sort(tuples, {}, [&](auto& each) { return model.index_of(std::get<0>(each)); });
  return std::tuple(std::move(tuples), std::move(matching.missing), std::move(matching.unexpected));
}

// Puts the tensors in a dict, and returns the metadata and the report.
nb::object unpack_loaded(const Loaded& loaded, const nb::dict& tensors) {
  for (const auto& [name, tensor] : loaded.tensors) tensors[nb::cast(name)] = to_python(tensor);
  return nb::make_tuple(loaded.metadata, loaded.report);
}

// A TensorPrefetcher that is made on its first use, so that a child which was forked before that
// can use it, and one forked afterwards never waits for its parent's reads. The GIL guards it.
class PrefetcherHandle {
 public:
  PrefetcherHandle(const ModelReader& model, Selection items, std::uint64_t budget)
      : model_(model), items_(std::move(items)), budget_(budget) {}

  nb::object take(std::size_t item, const LoadOptions& request, std::uintptr_t stream,
                  const std::optional<std::string>& dtype) {
    model::TensorPrefetcher& prefetcher = get();
    model::ReadDestination destination = model::destination_of(request);
    destination.stream = from_address<void>(stream);
    const auto wanted = dtype_if_any(dtype);
    return to_python(without_gil([&] { return prefetcher.take(item, destination, wanted); }));
  }

  void close() {
    if (process_ && *process_ != process_id()) return;
    without_gil([&prefetcher = get()] { prefetcher.close(); });
  }

 private:
  model::TensorPrefetcher& get() {
    if (!process_) {
      prefetcher_.get().emplace(model_, std::move(items_), budget_);
      process_ = process_id();
    }
    model::check_not_forked(model_, *process_);
    return *prefetcher_.get();
  }

  const ModelReader& model_;
  Selection items_;
  const std::uint64_t budget_;
  std::optional<pid_t> process_;
  PerProcess<std::optional<model::TensorPrefetcher>> prefetcher_;
};

void bind_load_jobs(nb::module_& module) {
  module.def("load",
             [](const SourcePaths& paths, const LoadOptions& request, const nb::dict& tensors) {
               const Source source = source_from(paths);
               return unpack_loaded(without_gil([&] { return load(source, request); }), tensors);
             });
  module.def("load_into", [](const Views& views, const SourcePaths& paths,
                             const LoadOptions& request, bool strict) {
    const Source source = source_from(paths);
    return without_gil([&] { return load_into(tensors_from(views), source, request, strict); });
  });
}

void bind_reader(nb::module_& module) {
  nb::class_<Reader>(module, "Reader")
      .def("__init__",
           [](Reader* self, const SourcePaths& paths, const LoadOptions& request) {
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
      .def("report", &Reader::report)
      .def("read", [](Reader& self, std::string_view name, const std::vector<SliceTuple>& slices,
                      std::uintptr_t stream) {
        return to_python(without_gil(
            [&] { return self.get_slice(name, slices_from(slices), from_address<void>(stream)); }));
      });
}

void bind_opening(nb::class_<ModelReader>& reader) {
  reader
      .def("__init__",
           [](ModelReader* self, const SourcePaths& paths, const LoadOptions& request) {
             const Source source = source_from(paths);
             without_gil([&] { new (self) ModelReader(source, request); });
           })
      // Opens files of a format that only Python can parse.
      .def_static(
          "from_index",
          [](const SourcePaths& paths, const IndexTuples& entries, std::optional<Metadata> metadata,
             const LoadOptions& request) {
            const Source source = source_from(paths);
            format::TensorIndex index{.metadata = std::move(metadata)};
            for (const auto& [name, dtype, shape, file, offset, strides] : entries)
              index.entries.push_back({{name, dtype_from(dtype), shape}, offset, strides, file});
            return without_gil(
                [&] { return std::make_unique<ModelReader>(source, std::move(index), request); });
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("tensors", [](const ModelReader& self) { return info_tuples(self.tensors()); })
      .def("metadata", [](const ModelReader& self) { return self.metadata().value_or(Metadata()); })
      .def("refuse_unstored", &ModelReader::refuse_unstored)
      .def("unstored_names",
           [](const ModelReader& self) {
             const auto names = self.unstored_names();
             return std::vector(names.begin(), names.end());
           })
      .def("refuse_unreadable", &ModelReader::refuse_unreadable)
      .def("fingerprint", &ModelReader::fingerprint, releases_gil)
      .def("report", &ModelReader::report);
}

void bind_blocking_reads(nb::class_<ModelReader>& reader) {
  reader.def("select", select_slices, nb::arg(), nb::arg("only_readable") = false, releases_gil)
      .def("match", match_slices, releases_gil)
      .def("load",
           [](const ModelReader& self, const LoadOptions& request, const nb::dict& tensors) {
             return unpack_loaded(without_gil([&] { return model::load_tensors(self, request); }),
                                  tensors);
           })
      .def("fill",
           [](const ModelReader& self, const Views& views, const LoadOptions& request) {
             return without_gil(
                 [&] { return model::fill_targets(self, tensors_from(views), request); });
           })
      .def("check_ranges", [](const ModelReader& self,
                              const std::vector<std::pair<std::string, std::string>>& named,
                              const LoadOptions& request) {
        std::vector<std::pair<std::string, DType>> dtypes;
        dtypes.reserve(named.size());
        for (const auto& [name, dtype] : named) dtypes.emplace_back(name, dtype_from(dtype));
        without_gil([&] { model::check_ranges(self, dtypes, request); });
      });
}

void bind_background_reads(nb::module_& module, nb::class_<ModelReader>& reader) {
  nb::class_<engine::ReportBuilder>(module, "ReportBuilder")
      .def(nb::init<>())
      .def("report", &engine::ReportBuilder::report);
  nb::class_<PendingRead>(module, "PendingRead")
      .def("ends_within",
           [](PendingRead& self, std::int64_t milliseconds) {
             return without_gil(
                 [&] { return self.ends_within(std::chrono::milliseconds(milliseconds)); });
           })
      .def("wait", &PendingRead::wait, releases_gil)
      .def("cancel", &PendingRead::cancel, releases_gil);
  nb::class_<PrefetcherHandle>(module, "TensorPrefetcher")
      .def("take", &PrefetcherHandle::take, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("close", &PrefetcherHandle::close);

  reader.def(
      "prefetch",
      [](const ModelReader& self, const TensorSliceTuples& slices, std::uint64_t budget) {
        return std::make_unique<PrefetcherHandle>(self, selection_from(self, slices), budget);
      },
      nb::keep_alive<0, 1>());
  // `owner` keeps the targets' memory. It, the reader and the builder outlast the PendingRead.
  reader.def(
      "start_into",
      [](const ModelReader& self, const TensorSliceTuples& slices,
         const std::vector<ViewTuple>& views, const LoadOptions& request, nb::handle /*owner*/,
         engine::ReportBuilder* report_builder) {
        std::vector<Tensor> targets(views.size());
        std::ranges::transform(views, targets.begin(), tensor_from);
        const model::ReadContext context{
            self, self.options(),
            report_builder != nullptr ? *report_builder : self.report_builder()};
        return without_gil([&] {
          return std::make_unique<PendingRead>(context, selection_from(self, slices),
                                               std::move(targets), request.stream);
        });
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("report_builder").none() = nb::none(),
      nb::keep_alive<0, 1>(), nb::keep_alive<0, 5>(), nb::keep_alive<0, 6>());
}

void bind_pretrained_folder(nb::module_& module) {
  nb::class_<PretrainedFolder>(module, "PretrainedFolder")
      .def("__init__",
           [](PretrainedFolder* self, const nb::bytes& path, const LoadOptions& request) {
             const storage::Location location = storage::Location::parse(path_from(path));
             without_gil([&] {
               new (self) PretrainedFolder(location, engine::engine_or_shared(request.engine));
             });
           })
      .def("read",
           [](const PretrainedFolder& self, const std::string& name) -> nb::object {
             const auto text = without_gil([&] { return self.read(name); });
             return text ? nb::object(bytes_from(*text)) : nb::none();
           })
      .def(
          "weights",
          [](const PretrainedFolder& self, const std::optional<std::string>& configured) {
            return bytes_from(without_gil([&] { return self.weights(configured); }).text());
          },
          nb::arg().none());
}

std::string unpickle_in_process(std::string_view request) {
  const VisitingThread visiting;
  const nb::object answer = nb::module_::import_("headrace._formats.pickles")
                                .attr("answer")(nb::bytes(request.data(), request.size()));
  const auto text = nb::cast<nb::bytes>(answer);
  return {text.c_str(), text.size()};
}

// The offset and the size of each uncompressed member of a zip file of torch.save.
auto zip_members(const storage::Location& location, const LoadOptions& request) {
  const Engine engine = engine::engine_or_shared(request.engine);
  Runtime& runtime = Runtime::of(engine);
  const auto store = runtime.open(runtime.storage().resolve(location));
  const format::FileProbe file = model::probe_of(*store, {});
  const format::torch::ZipArchive archive(file, {0, file.size});
  std::vector<std::string> names;
  for (const auto& [name, member] : archive.members()) {
    if (member.is_plain) names.push_back(name);
  }
  const std::vector<Extent> extents = archive.locate(names);
  std::map<std::string, std::pair<std::uint64_t, std::uint64_t>> members;
  for (std::size_t i = 0; i < names.size(); ++i)
    members[names[i]] = {extents[i].offset, extents[i].size};
  return members;
}

void bind_torch_formats(nb::module_& module, nb::class_<ModelReader>& reader) {
  format::torch::set_unpickler(unpickle_in_process);
  module.def("zip_members", [](const nb::bytes& path, const LoadOptions& request) {
    const storage::Location location = storage::Location::parse(path_from(path));
    return without_gil([&] { return zip_members(location, request); });
  });
  // The names of a stock DCP checkpoint's values, and its planner's data as JSON.
  reader.def("dcp_values", [](const ModelReader& self) -> nb::object {
    if (self.dcp() == nullptr) return nb::none();
    nb::list names;
    for (const auto& [name, value] : self.dcp()->values) names.append(name);
    return nb::make_tuple(names, self.dcp()->planner_data);
  });
  reader.def("read_dcp_value", [](const ModelReader& self, const std::string& name) {
    return bytes_from(without_gil([&] { return self.read_dcp_value(name); }));
  });
}

}  // namespace

void bind_model(nb::module_& module) {
  module.def("bit_width", [](const std::string& dtype) { return bit_width(dtype_from(dtype)); });
  bind_load_jobs(module);
  bind_reader(module);
  bind_pretrained_folder(module);
  nb::class_<ModelReader> reader(module, "ModelReader");
  bind_opening(reader);
  bind_blocking_reads(reader);
  bind_background_reads(module, reader);
  bind_torch_formats(module, reader);
}

}  // namespace headrace::python
