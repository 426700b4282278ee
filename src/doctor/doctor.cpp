#include "arithmetic.hpp"
#include "fail.hpp"
#include "headrace/detail/files.hpp"
#include "home.hpp"
#include "probe_process.hpp"
#include "rules.hpp"
#include "system.hpp"
#include "url.hpp"

namespace headrace {
namespace {

checkup::Facts read_capture(const std::filesystem::path& path) {
  const auto text = read_small_file(path, 4 * MiB);
  if (!text) throw system_failure(path.string(), "read", errno);
  return checkup::parse_facts(*text, path.string());
}

}  // namespace

detail::Diagnosis detail::examine(const Examination& examination) {
  if (is_url(examination.path)) {
    fail(ErrorKind::argument,
         "{}: is a URL, which is never direct; name a local path, such as the cache's folder",
         shown(examination.path));
  }
  const bool captures = !examination.capture.empty();
  if (captures) {
    check_replaceable(examination.capture);
    check_own_kind(examination.capture, checkup::version_key, "a capture");
  }
  const checkup::Facts facts =
      examination.from.empty() ? checkup::gather(examination) : read_capture(examination.from);
  if (captures) replace_file(examination.capture, to_json(facts, 1) + '\n');
  return judge(facts, examination.consumer_rate);
}

Verdict doctor(const std::filesystem::path& path, const DoctorOptions& options) {
  return detail::examine({options, expand_home(path)}).verdict;
}

}  // namespace headrace
