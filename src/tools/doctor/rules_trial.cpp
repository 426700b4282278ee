// Rules for the results of the trial (TrialFacts) and for a probe process that failed.
#include <fmt/core.h>

#include "tools/doctor/rules.hpp"
#include "util/arithmetic.hpp"

namespace headrace::tools::doctor {
namespace {

// An error message up to its semicolon. The rest is advice that applies only to a job.
std::string cause_of(const std::string& error) { return error.substr(0, error.find(';')); }

void check_probe_exit(Analysis& analysis) {
  const Facts& facts = analysis.facts;
  const std::string how = facts.ending + ' ' + facts.ending_detail;
  if (!facts.step.starts_with("cufile")) {
    return analysis.unknown(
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
  // A step that hung may only have been slow, so it is no blocker.
  facts.ending == "hung" ? analysis.unknown(reason) : analysis.block(reason);
}

void check_library(Analysis& analysis, int version) {
  constexpr int first_with_counters = 1150;
  const std::string name =
      version == 0 ? "older than 1.8" : fmt::format("{}.{}", version / 1000, version % 1000 / 10);
  if (version >= first_with_counters)
    return analysis.pass("cufile_library", "libcufile is " + name + '.');
  analysis.presume_blocked(
      {"old_cufile",
       fmt::format("libcufile is {}, and has no counters, so Headrace cannot prove DMA and does "
                   "not take it.",
                   name),
       "Install cuFile 1.15 or later, as by 'pip install -U nvidia-cufile'. If it is not in the "
       "job's Python environment, give its path in HEADRACE_CUFILE_LIBRARY (the option "
       "cufile_library), since PyTorch loads its own."});
}

void check_trial_read(Analysis& analysis) {
  const TrialFacts& trial = analysis.facts.trial;
  if (trial.route == "direct") {
    return analysis.pass(
        "trial", fmt::format("cuFile's counters show that a read of {} went by DMA.", trial.file));
  }
  if (trial.refusal) {
    // Lustre sends small requests through the host even where it has DMA.
    const bool is_inconclusive = trial.route == "unconfirmed" ||
                                 trial.refusal->code == "no_gpu_scratch" ||
                                 (trial.route == "compat" && trial.bytes < MiB);
    return is_inconclusive ? analysis.unknown(*trial.refusal) : analysis.block(*trial.refusal);
  }
  if (trial.gpus == 0 || !analysis.facts.step.empty()) return;
  analysis.unknown(
      {"no_trial", "No read was tried through cuFile.",
       trial.file.empty() ? "Give the path of a readable file of 1 MiB or more." : ""});
}

}  // namespace

void evaluate_gpu(Analysis& analysis) {
  const TrialFacts& trial = analysis.facts.trial;
  if (!trial.gpu.empty())
    return analysis.pass("gpu", fmt::format("CUDA can use GPU {}.", trial.gpu));
  const auto error = analysis.facts.errors.find("cuda");
  if (error == analysis.facts.errors.end())
    return analysis.unknown({"gpu", "CUDA was not tried, or gave no answer.", ""});
  std::string cause = cause_of(error->second);
  if (!cause.empty())
    cause[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(cause[0])));
  analysis.block({"no_gpu", cause + '.',
                  analysis.gpus.empty()
                      ? "Run this on a node with an NVIDIA GPU."
                      : "Check 'nvidia-smi', CUDA_VISIBLE_DEVICES and the container's devices."});
}

void evaluate_trial(Analysis& analysis) {
  const Facts& facts = analysis.facts;
  if (facts.trial.cufile_version) check_library(analysis, *facts.trial.cufile_version);
  check_trial_read(analysis);
  if (!facts.trial.link_elsewhere.empty()) {
    analysis.warn({"links_leave_mount",
                   fmt::format("{} is a link to another mount, which this verdict does not cover.",
                               facts.trial.link_elsewhere),
                   "Run the doctor on that link."});
  }
  if (!facts.step.empty()) check_probe_exit(analysis);
  for (const auto& [step, error] : facts.errors) {
    const bool is_reported = step == "cuda" || (facts.host && error == facts.host->options_error);
    if (!is_reported)
      analysis.unknown({"probe_failed", fmt::format("The step '{}' failed: {}.", step, error), ""});
  }
}

}  // namespace headrace::tools::doctor
