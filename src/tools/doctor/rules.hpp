// The rules, which turn Facts into findings. They do no I/O. Every check ends either as a finding
// or as passed, so that the output never omits one silently.
#pragma once

#include <string>
#include <vector>

#include "tools/doctor/doctor.hpp"
#include "tools/doctor/facts.hpp"
#include "tools/doctor/tree.hpp"

namespace headrace::tools::doctor {

/// The input of the rules, and the results that they have added so far. `facts` must outlive it.
class Analysis {
 public:
  explicit Analysis(const Facts& node_facts);

  const Facts& facts;
  const PciTree tree;
  const PciNodes gpus = tree.of_kind("gpu");
  /// The controllers and NICs that carry the path's data. For a topology alone, every NVMe drive.
  const PciNodes sources;

  std::vector<Finding> findings;
  std::vector<Reason> passed;

  /// Adds a blocker: a reason for which Headrace will not take the direct route.
  void block(const Reason& reason);
  /// Adds a condition known to stop cuFile's DMA. It is only a warning if the trial read used DMA
  /// anyway.
  void presume_blocked(const Reason& reason);
  void warn(const Reason& reason);
  void unknown(const Reason& reason);
  void pass(const std::string& code, const std::string& message);

  /// The mount that holds the path. Null if unknown.
  const node::Mount* mount() const;
  /// The storage layers of the path's own mount, without those of any mount that backs it.
  std::span<const StorageLayer> layers() const;

 private:
  void add(const char* severity, const Reason& reason);
};

void evaluate_gpu(Analysis& analysis);
void evaluate_mount(Analysis& analysis);
void evaluate_drivers(Analysis& analysis);
void evaluate_trial(Analysis& analysis);
void evaluate_tree(Analysis& analysis);
void evaluate_devices(Analysis& analysis);
void evaluate_process(Analysis& analysis);

/// Whether DMA would be faster here. Rates are in bytes per second; an unset rate is unknown or
/// sets no limit.
struct Payoff {
  std::optional<double> storage;
  bool is_storage_measured = false;  ///< If false, `storage` is the capacity of the drives' links.
  std::optional<double> link;
  std::optional<double> host_path;
  std::optional<double> consumer;

  std::optional<bool> pays;
  std::string explanation;
};

Payoff evaluate_payoff(const Analysis& analysis, std::optional<double> consumer);

/// Runs every rule. `consumer` is the rate at which the user's job takes data, if known.
DoctorResult evaluate_facts(const Facts& facts, std::optional<double> consumer);

/// The storage stack, the PCIe tree, the table of GPUs and drives, and every check, as text.
std::string format_analysis(const Analysis& analysis);

}  // namespace headrace::tools::doctor
