// What Python's Checkpoints needs. _native.pyi has the signatures of the callbacks.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "checkpoint/memory_sums.hpp"
#include "checkpoint/restore.hpp"
#include "checkpoint/save.hpp"
#include "checkpoint/save_queue.hpp"
#include "checkpoint/step_save.hpp"
#include "interpreter.hpp"
#include "module.hpp"
#include "tools/convert.hpp"
#include "util/error.hpp"
#include "values.hpp"

namespace headrace::python {
namespace {

using checkpoint::RankGroup;
using checkpoint::RestoreTargets;
using checkpoint::StepRequest;
using SliceTuples = std::map<std::string, std::vector<SliceTuple>>;
using Texts = std::map<std::string, std::string>;

// Any thread may call the result's `gather`. No Python object leaves that call.
RankGroup python_rank_group(std::size_t rank, std::size_t size, nb::callable gather) {
  const std::shared_ptr<PyObject> held(gather.release().ptr(), release_later);
  return {rank, size, [held](const std::string& message) {
            const VisitingThread visit;
            try {
              std::vector<std::string> all;
              for (const nb::handle each : nb::handle(held.get())(bytes_from(message)))
                all.push_back(path_from(nb::borrow<nb::bytes>(each)));
              return all;
            } catch (const nb::python_error& error) {
              throw Error(ErrorKind::storage, nb::str(error.value()).c_str(), ErrorCause::system);
            }
          }};
}

RestoreTargets::Slices slices_by_name(const SliceTuples& tuples) {
  RestoreTargets::Slices slices;
  for (const auto& [name, each] : tuples) slices[name] = slices_from(each);
  return slices;
}

// RestoreTargets that call the two Python functions, which must outlive the result.
RestoreTargets python_restore_targets(const nb::callable& plan, const nb::callable& supply) {
  const auto call_plan = [&plan](const checkpoint::OpenStep& step) {
    const nb::gil_scoped_acquire gil;
    const nb::object named =
        plan(bytes_from(step.folder.text()), step.metadata, info_tuples(step.reader->tensors()));
    RestoreTargets::Plan planned{.reads = slices_by_name(nb::cast<SliceTuples>(named[1])),
                                 .device = DeviceId::from_ordinal(nb::cast<int>(named[2]))};
    for (const auto& [name, dtype] :
         nb::cast<std::vector<std::pair<std::string, std::string>>>(named[0]))
      planned.conversions.emplace_back(name, dtype_from(dtype));
    return planned;
  };
  const auto call_supply = [&supply](const Report& verification, const RestoreTargets::Fill& fill) {
    const nb::gil_scoped_acquire gil;
    supply(Report(verification),
           nb::cpp_function([&fill](const Views& views, const SliceTuples& slices) {
             return without_gil([&] { return fill(tensors_from(views), slices_by_name(slices)); });
           }));
  };
  return {call_plan, call_supply};
}

void bind_step_request(nb::module_& module) {
  nb::class_<RankGroup>(module, "RankGroup").def(nb::init<>());
  module.def("rank_group", python_rank_group);
  nb::class_<StepRequest>(module, "StepRequest")
      .def(nb::init<>())
      .def_rw("number", &StepRequest::number)
      .def_rw("metric", &StepRequest::metric)
      .def_rw("ranks", &StepRequest::ranks)
      .def_rw("file_metadata", &StepRequest::file_metadata)
      .def_rw("saver", &StepRequest::saver)
      .def("overlap", [](StepRequest& self, std::set<std::string> names, nb::callable side_stream) {
        const std::shared_ptr<PyObject> held(side_stream.release().ptr(), release_later);
        self.overlap = {
            std::move(names), [held] {
              const nb::gil_scoped_acquire gil;
              return from_address<void>(nb::cast<std::uintptr_t>(nb::handle(held.get())()));
            }};
      });
}

void bind_run(nb::module_& module) {
  using namespace nb::literals;
  using Count = std::optional<std::uint64_t>;
  nb::class_<Checkpoints>(module, "Checkpoints")
      .def(
          "__init__",
          [](Checkpoints* self, const nb::bytes& folder, Count keep, Count every, Count best,
             const std::vector<nb::bytes>& drives, const std::optional<nb::bytes>& mirror) {
            new (self) Checkpoints(path_from(folder),
                                   {keep, source_from(drives).paths(), every, best,
                                    mirror ? std::optional(path_from(*mirror)) : std::nullopt});
          },
          "folder"_a, "keep"_a.none(), "every"_a.none(), "best"_a.none(), "drives"_a,
          "mirror"_a.none())
      .def("steps", &Checkpoints::steps, "engine"_a.none(), releases_gil)
      .def("remove", &Checkpoints::remove, "step"_a, "engine"_a.none(), releases_gil)
      .def(
          "path",
          [](const Checkpoints& self, std::uint64_t step, const std::optional<Engine>& engine) {
            return bytes_from(without_gil([&] { return self.folder_of(step, engine); }));
          },
          "step"_a, "engine"_a.none())
      .def(
          "wait_for_saves",
          [](const Checkpoints& self) {
            checkpoint::SaveQueue::get().wait_for_earlier(checkpoint::Run(self).folder);
            checkpoint::SaveQueue::get().throw_unseen_error();
          },
          releases_gil)
      .def(
          "save",
          [](const Checkpoints& self, const StepRequest& step, const Views& views,
             const SaveOptions& request) {
            return start_step_save(checkpoint::Run(self), step, tensors_from(views), request);
          },
          releases_gil)
      .def(
          "restore",
          [](const Checkpoints& self, Count step, const LoadOptions& request,
             const RankGroup& ranks, const nb::callable& plan, const nb::callable& supply) {
            const RestoreTargets targets = python_restore_targets(plan, supply);
            const auto restored = without_gil(
                [&] { return restore_step(checkpoint::Run(self), step, targets, request, ranks); });
            return restored ? std::optional(std::pair(restored->step, restored->report))
                            : std::nullopt;
          },
          "step"_a.none(), "request"_a, "ranks"_a, "plan"_a, "supply"_a);
}

// Writes some of a source's tensors to one file, under new names, and small files beside it.
Report export_tensors(const nb::bytes& source, const nb::bytes& file,
                      const std::vector<std::pair<std::string, std::string>>& new_names,
                      const Texts& texts, const LoadOptions& request) {
  const std::filesystem::path from = path_from(source);
  const storage::Location to = storage::Location::parse(path_from(file)).absolute();
  const tools::ConvertOptions options{.load = request,
                                      .new_names = {new_names.begin(), new_names.end()},
                                      .metadata = Metadata{{"format", "pt"}}};
  const ReleasedGil released;
  Report report = tools::convert(from, to, options).report;
  checkpoint::save_texts(texts, to.parent(), {.engine = request.engine});
  return report;
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  bind_step_request(module);
  bind_run(module);
  module.def("export_tensors", export_tensors);
  module.def(
      "fingerprints_of",
      [](const Views& views, const std::vector<int>& gpus, const SaveOptions& request) {
        return checkpoint::fingerprints_of(tensors_from(views), gpus, request);
      },
      releases_gil);
  module.def(
      "prepare_snapshot",
      [](int gpu, std::uint64_t bytes, const SaveOptions& request) {
        const Engine engine = engine::engine_or_shared(request.engine);
        checkpoint::prepare_snapshot(DeviceId::cuda(gpu), bytes, Runtime::of(engine));
      },
      releases_gil);
}

}  // namespace headrace::python
