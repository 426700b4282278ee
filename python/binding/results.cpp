#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "headrace/dataset.hpp"
#include "headrace/report.hpp"
#include "module.hpp"
#include "node/memory.hpp"
#include "util/error.hpp"

namespace headrace::python {
namespace {

using CountsByName = std::map<std::string, std::uint64_t>;

void raise_in_python(const Error& error) try {
  const nb::object exception =
      nb::module_::import_("headrace._errors")
          .attr("from_native")(error.kind(), error.what(), error.system_error(), error.cause());
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
} catch (nb::python_error& other) {
  other.restore();  // such as a KeyboardInterrupt that was pending
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    raise_in_python(error);
  } catch (const std::bad_alloc&) {
    raise_in_python(node::out_of_host_memory(""));
  }
}

// A report can quote a file's name, which need not be UTF-8. Such bytes become U+FFFD.
nb::object lenient_str(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size follows
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal(decoded);
}

nb::list name_list(const std::vector<std::string>& names) {
  nb::list list;
  for (const std::string& name : names) list.append(lenient_str(name));
  return list;
}

nb::list reason_list(const std::vector<Reason>& reasons) {
  nb::list list;
  for (const Reason& reason : reasons) {
    nb::dict fields;
    fields["code"] = lenient_str(reason.code);
    fields["message"] = lenient_str(reason.message);
    fields["fix"] = lenient_str(reason.fix);
    list.append(fields);
  }
  return list;
}

std::vector<Reason> reasons_from(nb::handle list) {
  std::vector<Reason> reasons;
  for (const auto& fields : nb::cast<std::vector<std::map<std::string, std::string>>>(list))
    reasons.push_back({fields.at("code"), fields.at("message"), fields.at("fix")});
  return reasons;
}

nb::dict report_fields(const Report& report) {
  nb::dict routes;
  for (const auto& [route, count] : report.routes) routes[lenient_str(to_string(route))] = count;
  nb::dict fields;
  fields["bytes"] = report.bytes;
  fields["storage_bytes"] = report.storage_bytes;
  fields["seconds"] = report.seconds;
  fields["cpu_seconds"] = report.cpu_seconds;
  fields["device"] = report.device;
  fields["threads"] = report.threads;
  fields["routes"] = routes;
  fields["verified"] = report.verified;
  fields["not_direct"] = reason_list(report.not_direct);
  fields["fallbacks"] = reason_list(report.fallbacks);
  fields["missing"] = name_list(report.missing);
  fields["unexpected"] = name_list(report.unexpected);
  fields["snapshot"] = report.snapshot;
  fields["decoded"] = report.decoded;
  fields["page_cache"] = reason_list(report.page_cache);
  return fields;
}

nb::dict dataset_report_fields(const DatasetReport& report) {
  nb::dict fields = report_fields(report);
  fields["batches"] = report.batches;
  fields["records"] = report.records;
  fields["wait_seconds"] = report.wait_seconds;
  fields["compute_seconds"] = report.compute_seconds;
  fields["io_seconds"] = report.io_seconds;
  fields["overlap_factor"] = report.overlap_factor;
  fields["limit"] = report.limit;
  fields["prefetch_bytes"] = report.prefetch_bytes;
  fields["read_bytes"] = report.read_bytes;
  return fields;
}

// The inverse of `report_fields`.
Report report_from_fields(const nb::dict& fields) {
  Report report{.bytes = nb::cast<std::uint64_t>(fields["bytes"]),
                .storage_bytes = nb::cast<std::uint64_t>(fields["storage_bytes"]),
                .seconds = nb::cast<double>(fields["seconds"]),
                .cpu_seconds = nb::cast<double>(fields["cpu_seconds"]),
                .device = nb::cast<std::string>(fields["device"]),
                .threads = nb::cast<unsigned>(fields["threads"]),
                .verified = nb::cast<bool>(fields["verified"]),
                .not_direct = reasons_from(fields["not_direct"]),
                .fallbacks = reasons_from(fields["fallbacks"]),
                .missing = nb::cast<std::vector<std::string>>(fields["missing"]),
                .unexpected = nb::cast<std::vector<std::string>>(fields["unexpected"]),
                .snapshot = nb::cast<CountsByName>(fields["snapshot"]),
                .decoded = nb::cast<CountsByName>(fields["decoded"]),
                .page_cache = reasons_from(fields["page_cache"])};
  for (const auto& [route, count] : nb::cast<CountsByName>(fields["routes"]))
    report.routes[parse_route(route)] = count;
  return report;
}

}  // namespace

void bind_errors(nb::module_& module) {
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
  nb::enum_<ErrorCause>(module, "ErrorCause")
      .value("none", ErrorCause::none)
      .value("system", ErrorCause::system)
      .value("denied", ErrorCause::denied)
      .value("already_exists", ErrorCause::already_exists)
      .value("not_a_folder", ErrorCause::not_a_folder)
      .value("changed", ErrorCause::changed)
      .value("cancelled", ErrorCause::cancelled)
      .value("protocol", ErrorCause::protocol)
      .value("unsupported", ErrorCause::unsupported)
      .value("damaged_media", ErrorCause::damaged_media)
      .value("no_space", ErrorCause::no_space)
      .value("no_descriptors", ErrorCause::no_descriptors);
  nb::register_exception_translator(translate_error);
}

void bind_reports(nb::module_& module) {
  nb::class_<Report>(module, "Report")
      .def("__init__",
           [](Report* self, const nb::dict& fields) {
             new (self) Report(report_from_fields(fields));
           })
      .def("fields", report_fields)
      .def("merge", [](Report& self, const Report& next) { self.merge(next); });
  nb::class_<DatasetReport, Report>(module, "DatasetReport").def("fields", dataset_report_fields);
}

}  // namespace headrace::python
