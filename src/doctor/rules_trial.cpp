// What came of using the GPU and cuFile.
#include <fmt/core.h>

#include "arithmetic.hpp"
#include "rules.hpp"

namespace headrace::checkup {
namespace {

// What follows a semicolon is advice for a job.
std::string cause_of(const std::string& error) { return error.substr(0, error.find(';')); }

void judge_ending(Case& at) {
  const Facts& facts = at.facts;
  const std::string how = facts.ending + ' ' + facts.ending_detail;
  if (!facts.step.starts_with("cufile")) {
    return at.unknown(
        {"probe_" + facts.ending,
         fmt::format("The step '{}' {}, so what follows it is not known.", facts.step, how),
         "Look at 'dmesg' for a dead mount or GPU, or give a longer --deadline."});
  }
  const Reason reason{
      facts.ending == "hung" ? "cufile_hung" : "cufile_crashed",
      fmt::format("libcufile {} as it {}.", how,
                  facts.step == "cufile_read" ? "read" : "was loaded"),
      "Install a libcufile that matches the driver, and give its path in HEADRACE_CUFILE_LIBRARY, "
      "since PyTorch loads its own. Until then set HEADRACE_DIRECT=false."};
  // It may only have been slow.
  facts.ending == "hung" ? at.unknown(reason) : at.block(reason);
}

void judge_library(Case& at, int version) {
  constexpr int first_with_counters = 1150;
  const std::string name =
      version == 0 ? "older than 1.8" : fmt::format("{}.{}", version / 1000, version % 1000 / 10);
  if (version >= first_with_counters)
    return at.pass("cufile_library", "libcufile is " + name + '.');
  at.presume_blocked(
      {"old_cufile",
       fmt::format("libcufile is {}, and has no counters, so Headrace cannot prove DMA and does "
                   "not take it.",
                   name),
       "Install cuFile 1.15 or later, as by 'pip install -U nvidia-cufile'. If it is not in the "
       "job's Python environment, give its path in HEADRACE_CUFILE_LIBRARY (the option "
       "cufile_library), since PyTorch loads its own."});
}

void judge_read(Case& at) {
  const Trial& trial = at.facts.trial;
  if (trial.route == "direct") {
    return at.pass(
        "trial", fmt::format("cuFile's counters show that a read of {} went by DMA.", trial.file));
  }
  if (trial.refusal) {
    // Lustre sends small requests through the host even where it has DMA.
    const bool says_little = trial.route == "unconfirmed" ||
                             trial.refusal->code == "no_gpu_scratch" ||
                             (trial.route == "compat" && trial.bytes < MiB);
    return says_little ? at.unknown(*trial.refusal) : at.block(*trial.refusal);
  }
  if (trial.gpus == 0 || !at.facts.step.empty()) return;
  at.unknown({"no_trial", "No read was tried through cuFile.",
              trial.file.empty() ? "Give the path of a readable file of 1 MiB or more." : ""});
}

}  // namespace

void judge_gpu(Case& at) {
  const Trial& trial = at.facts.trial;
  if (!trial.gpu.empty()) return at.pass("gpu", fmt::format("CUDA can use GPU {}.", trial.gpu));
  const auto error = at.facts.errors.find("cuda");
  if (error == at.facts.errors.end())
    return at.unknown({"gpu", "CUDA was not tried, or gave no answer.", ""});
  std::string cause = cause_of(error->second);
  if (!cause.empty())
    cause[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(cause[0])));
  at.block({"no_gpu", cause + '.',
            at.gpus.empty()
                ? "Run this on a node with an NVIDIA GPU."
                : "Check 'nvidia-smi', CUDA_VISIBLE_DEVICES and the container's devices."});
}

void judge_trial(Case& at) {
  const Facts& facts = at.facts;
  if (facts.trial.cufile_version) judge_library(at, *facts.trial.cufile_version);
  judge_read(at);
  if (!facts.trial.link_elsewhere.empty()) {
    at.warn({"links_leave_mount",
             fmt::format("{} is a link to another mount, which this verdict does not cover.",
                         facts.trial.link_elsewhere),
             "Run the doctor on that link."});
  }
  if (!facts.step.empty()) judge_ending(at);
  for (const auto& [step, error] : facts.errors) {
    const bool is_told = step == "cuda" || (facts.host && error == facts.host->options_error);
    if (!is_told)
      at.unknown({"probe_failed", fmt::format("The step '{}' failed: {}.", step, error), ""});
  }
}

}  // namespace headrace::checkup
