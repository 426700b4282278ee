#include "headrace/detail/doctor.hpp"

#include <fmt/core.h>

#include "commands.hpp"
#include "headrace/headrace.hpp"
#include "terminal.hpp"

namespace headrace::cli {
namespace {

// CUDA must not start here, since it may be what hangs.
int gpu_to_try(const std::string& device) {
  if (device == "auto" || device == "cuda") return 0;
  const DeviceId chosen = DeviceId::parse(device);
  if (chosen.is_host()) throw Error(ErrorKind::argument, "--device must be a GPU, such as cuda:0");
  return chosen.ordinal();
}

detail::Examination examination_of(const Arguments& arguments) {
  const DoctorArguments& own = arguments.doctor;
  detail::Examination examination{{"/proc/self/exe", own.deadline, check_interrupt},
                                  arguments.path.empty() ? "." : arguments.path,
                                  gpu_to_try(arguments.device),
                                  own.topology,
                                  own.from,
                                  own.capture};
  if (!own.consumer.empty()) examination.consumer_rate = rate_from(own.consumer, "--consumer-rate");
  return examination;
}

}  // namespace

void run_doctor(const Arguments& arguments) {
  catch_interrupts();
  const auto [verdict, details] = detail::examine(examination_of(arguments));
  if (arguments.json) {
    fmt::print("{}\n", verdict.to_json());
  } else {
    const std::size_t end = verdict.summary.find('\n');
    fmt::print("{}{}{}", bold(verdict.summary.substr(0, end)), verdict.summary.substr(end),
               details);
  }
  if (!arguments.require.empty() && verdict.direct != true) throw RequirementNotMet();
}

}  // namespace headrace::cli
