// The child's side of the probe process (see probes.hpp).
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <functional>

#include "tools/doctor/probes.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::tools::doctor {
namespace {

void send(const std::string& line) { dprintf(facts_descriptor, "%s\n", line.c_str()); }

void begin(Facts& facts, const char* step) {
  facts.step = step;
  send(facts_to_json(facts));
}

void run_step(Facts& facts, const char* step, const std::function<void()>& probe) {
  begin(facts, step);
  try {
    probe();
  } catch (const std::bad_alloc&) {
    facts.errors[step] = "there is too little free memory";
  } catch (const std::exception& error) {
    facts.errors[step] = error.what();
  }
}

void probe_tree(Facts& facts) {
  for (PciNode& node : facts.nodes) probe_pci(node, "/");
}

void probe_node(Facts& facts, const fs::path& given, int gpu) {
  facts.path = given;
  run_step(facts, "host", [&] { facts.host = probe_host("/"); });
  run_step(facts, "topology", [&] {
    probe_topology(facts);
    probe_tree(facts);
  });
  begin(facts, "mount");
  std::error_code error;
  const fs::path path = fs::canonical(given, error);
  if (error) throw system_failure(given.string(), "examine", error.value());
  facts.path = path;
  facts.storage = probe_storage(path, "/");

  TrialFacts& trial = facts.trial;
  const auto& mount = facts.storage->mount;
  run_step(facts, "cuda", [&] { find_gpu(trial, gpu); });
  run_step(facts, "search", [&] { find_trial_file(trial, path, mount ? mount->point : ""); });
  run_step(facts, "storage", [&] { measure_storage(trial); });
  run_step(facts, "copies", [&] {
    measure_copies(trial, gpu);
    // An idle GPU slows its link, so read the link speeds again right after the copies.
    if (trial.copy_rate) probe_tree(facts);
  });
  run_step(facts, "cufile_library", [&] { load_cufile(trial); });
  run_step(facts, "cufile_read", [&] { read_by_cufile(trial, gpu); });
}

}  // namespace

// The arguments are "topology FILE", or a GPU's ordinal and a path.
void run_probe(std::span<char*> arguments) {
  if (arguments.size() != 2) std::_Exit(2);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core_file{};
  setrlimit(RLIMIT_CORE, &no_core_file);
  fcntl(facts_descriptor, F_SETFD, FD_CLOEXEC);
  try {
    Facts facts;
    if (const auto gpu = parse_number<int>(arguments[0])) {
      probe_node(facts, arguments[1], *gpu);
    } else {
      facts.is_topology_only = true;
      begin(facts, "topology");
      read_topology(arguments[1], facts);
    }
    begin(facts, "");
  } catch (const Error& error) {
    send(fmt::format("{}{} {} {}", error_mark, static_cast<int>(error.kind()), error.system_error(),
                     error.what()));
  }
  // Skip the exit handlers, in which cuFile is known to crash.
  std::_Exit(0);
}

}  // namespace headrace::tools::doctor
