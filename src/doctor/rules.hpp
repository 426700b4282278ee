// The rules, which are pure. Each check ends as a finding or as passed, so that none is silent.
#pragma once

#include <string>
#include <vector>

#include "facts.hpp"
#include "headrace/detail/doctor.hpp"
#include "tree.hpp"

namespace headrace::checkup {

/// What the rules work on, and what they have found.
class Case {
 public:
  explicit Case(const Facts& its_facts);

  const Facts& facts;
  const Tree tree;
  const Nodes gpus = tree.of_kind("gpu");
  /// The controllers and NICs that the path's bytes come through; with no path, every NVMe drive.
  const Nodes sources;

  std::vector<Finding> findings;
  std::vector<Reason> passed;

  /// Headrace will not go direct.
  void block(const Reason& reason);
  /// cuFile is known not to. It is only a warning if the trial read went by DMA all the same.
  void presume_blocked(const Reason& reason);
  void warn(const Reason& reason);
  void unknown(const Reason& reason);
  void pass(const std::string& code, const std::string& message);

  /// Null where it is not known.
  const Mount* mount() const;
  /// Of the path's own mount, and not of one under it.
  std::span<const Layer> layers() const;

 private:
  void add(const char* severity, const Reason& reason);
};

/// Such as "drive 0000:54:00.0, drive 0000:65:00.0 and 6 more".
std::string labels_of(const Nodes& nodes);

void judge_gpu(Case& at);
void judge_mount(Case& at);
void judge_drivers(Case& at);
void judge_trial(Case& at);
void judge_tree(Case& at);
void judge_devices(Case& at);
void judge_process(Case& at);

/// In bytes a second. What is unset is not known, or sets no limit.
struct Payoff {
  std::optional<double> storage;
  bool is_storage_measured = false;  ///< Otherwise it is what the drives' links could carry.
  std::optional<double> link;
  std::optional<double> host_path;
  std::optional<double> consumer;

  std::optional<bool> pays;
  std::string explanation;
};

Payoff judge_payoff(const Case& at, std::optional<double> consumer);

/// The verdict, and the rest for a terminal.
detail::Diagnosis judge(const Facts& facts, std::optional<double> consumer);

}  // namespace headrace::checkup
