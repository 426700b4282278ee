// The doctor's entry points.
#include "node/system.hpp"
#include "storage/location.hpp"
#include "tools/doctor/probes.hpp"
#include "tools/doctor/rules.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/files.hpp"

namespace headrace::tools::doctor {
namespace {

Facts read_capture(const std::filesystem::path& path) {
  const auto text = read_small_file(path, 4 * MiB);
  if (!text) throw system_failure(path.string(), "read", errno);
  return parse_facts(*text, path.string());
}

}  // namespace

DoctorResult diagnose_node(const DoctorRequest& request) {
  if (storage::Location::is_url(request.path.native())) {
    fail(ErrorKind::argument,
         "{}: is a URL, which is never direct; name a local path, such as the cache's folder",
         storage::Location::redact(request.path.native()));
  }
  const bool captures = !request.capture.empty();
  if (captures) {
    check_replaceable(request.capture);
    check_file_type(request.capture, version_key, "a capture");
  }
  const Facts facts = request.from.empty() ? gather_facts(request) : read_capture(request.from);
  if (captures) replace_file(request.capture, facts_to_json(facts, 1) + '\n');
  return evaluate_facts(facts, request.consumer_rate);
}

}  // namespace headrace::tools::doctor

namespace headrace {

Verdict doctor(const std::filesystem::path& path, const DoctorOptions& options) {
  return tools::doctor::diagnose_node({options, expand_home(path)}).verdict;
}

}  // namespace headrace
