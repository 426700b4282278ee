// Parses the command line, runs one subcommand, and turns its errors into an exit status.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <functional>

#include "codec/gdeflate.hpp"
#include "commands.hpp"
#include "headrace/headrace.hpp"
#include "node/memory.hpp"
#include "storage/location.hpp"
#include "terminal.hpp"
#include "tools/doctor/doctor.hpp"
#include "util/files.hpp"

namespace headrace::cli {
namespace {

enum ExitStatus : std::uint8_t { done = 0, failed = 1, wrong_usage = 2, requirement_not_met = 3 };

int report_error(const Arguments& arguments, std::string_view message, ExitStatus status) {
  if (arguments.json) print_json({{"error", message}, {"status", status}});
  fmt::print(stderr, "headrace: {}\n", printable(message));
  return status;
}

// Redacts URLs in a message of the parser, which quotes the arguments that it did not expect.
std::string without_secrets(std::string message, const std::vector<std::string>& arguments) {
  for (const std::string& argument : arguments) {
    const std::size_t at = message.find(argument);
    if (at != std::string::npos)
      message.replace(at, argument.size(), storage::Location::redact(argument));
  }
  return message;
}

ExitStatus status_of(const Error& error) {
  if (error.kind() == ErrorKind::route) return requirement_not_met;
  return error.kind() == ErrorKind::argument ? wrong_usage : failed;
}

void add_doctor_options(CLI::App& doctor, Arguments& arguments) {
  DoctorArguments& specific = arguments.doctor;
  auto* path = doctor.add_option("PATH", arguments.path, "A file or folder (default: this folder)");
  auto* topology =
      doctor
          .add_option("--topology", specific.topology, "Judge this XML export of hwloc's instead")
          ->excludes(path);
  doctor.add_option("--from", specific.from, "Judge this capture instead")
      ->excludes(path, topology);
  doctor.add_option("--capture", specific.capture, "Save all the facts in this file");
  doctor.add_option("--require", arguments.require, "'direct': exit with 3 unless DMA is proven")
      ->check(CLI::IsMember({"direct"}));
  doctor.add_option("--consumer-rate", specific.consumer,
                    "The rate at which your job takes data, such as 5GB/s");
  doctor.add_option("--device", arguments.device, "The GPU to try, as cuda:N (default: cuda:0)");
  doctor
      .add_option("--deadline", specific.deadline,
                  "The seconds that each step may take (default: 15)")
      ->check(CLI::Range(0.1, 3600.0));
}

void add_bench_options(CLI::App& bench, Arguments& arguments) {
  BenchArguments& specific = arguments.bench;
  bench.add_option("PATH", arguments.path, "A folder on the drive, or a gdsio job file")
      ->required();
  bench.add_option("--model", specific.model,
                   "Predict the times of this model, or of a size such as 16GB");
  bench.add_option("--html", specific.html, "Write a page with plots to this file");
  bench
      .add_option_function<std::string>(
          "--tune",
          [&specific](const std::string& file) {
            specific.tune = file.empty() ? "headrace-config.json" : file;
          },
          "Write options that suit this node to a config file (default: headrace-config.json)")
      ->expected(0, 1);
  bench.add_option("--size", specific.size,
                   "The size of the scratch file (default: to suit the drive)");
  bench.add_option("--seconds", specific.seconds, "About how long it runs (default: 40)")
      ->check(CLI::Range(0.1, 86400.0));
}

// Expands "~" in paths. A shell does not do so in quotes or after "=", and a job scheduler may use
// no shell.
void expand_homes(Arguments& arguments) {
  std::vector<std::string*> paths{&arguments.path,        &arguments.destination,
                                  &arguments.report,      &arguments.doctor.topology,
                                  &arguments.doctor.from, &arguments.doctor.capture,
                                  &arguments.bench.model, &arguments.bench.html};
  if (arguments.bench.tune) paths.push_back(&*arguments.bench.tune);
  for (std::string& source : arguments.source) paths.push_back(&source);
  for (std::string* path : paths) *path = expand_home(*path);
}

using Run = void (*)(const Arguments&);

CLI::App* add_command(CLI::App& parent, Arguments& arguments, const char* name, const char* summary,
                      Run run) {
  CLI::App* added = parent.add_subcommand(name, summary)->callback([&arguments, run] {
    expand_homes(arguments);
    run(arguments);
  });
  added->add_flag("--json", arguments.json, "Print one JSON object");
  return added;
}

void add_cache_commands(CLI::App& app, Arguments& arguments) {
  CLI::App& cache =
      *app.add_subcommand("cache", "Manage the node's cache of URLs")->require_subcommand(1);
  cache.add_flag("--json", arguments.json, "Print one JSON object");
  add_command(cache, arguments, "ls", "List what it holds, the last used first", run_cache_list);
  add_command(cache, arguments, "fill", "Download a model or an object into it", run_cache_fill)
      ->add_option("SOURCE", arguments.source, "URLs")
      ->required();
  add_command(cache, arguments, "prune", "Remove what was used least recently", run_cache_prune)
      ->add_option("--size", arguments.cache_size,
                   "What may stay, such as 0 or 50GB (default: cache_size)");
}

void add_pack_commands(CLI::App& app, Arguments& arguments) {
  PackArguments& specific = arguments.pack;
  CLI::App& pack =
      *add_command(app, arguments, "pack", "Compress a model, so that it loads faster", run_pack);
  pack.add_option("SOURCE", arguments.path, "A safetensors file, an index or a folder")->required();
  auto* out = pack.add_option("OUT", arguments.destination, "A path or an s3:// URL");
  pack.add_option("--codec", specific.codec, "ans (the default), zstd or lz4");
  auto* estimate =
      pack.add_flag("--estimate", specific.estimate, "Write nothing, and say whether packing pays")
          ->excludes(out);
  pack.add_option("--storage-rate", specific.storage_rate, "For the estimate (default: 3GB/s)")
      ->needs(estimate);
  pack.add_option("--device", arguments.device, "For the estimate: auto, cpu or cuda:N")
      ->needs(estimate);
  CLI::App& unpack =
      *add_command(app, arguments, "unpack", "Give back the files that were packed", run_unpack);
  unpack.add_option("PACKED", arguments.path, "A packed file, an index or a folder")->required();
  unpack.add_option("OUT", arguments.destination, "A path or an s3:// URL")->required();
  for (CLI::App* each : {&pack, &unpack}) {
    each->add_flag_callback("--trust-gdeflate", codec::trust_gdeflate,
                            "Read gdeflate files, whose decoder is not safe on crafted ones");
  }
}

void add_commands(CLI::App& app, Arguments& arguments) {
  const auto command = [&](const char* name, const char* summary, Run run) {
    return add_command(app, arguments, name, summary, run);
  };
  CLI::App* load = command("load", "Load a model, and report the rate and the routes", run_load);
  CLI::App* inspect =
      command("inspect", "Check a model's headers, and list its tensors", run_inspect);
  CLI::App* verify =
      command("verify", "Check a file, a model or checkpoints against their checksums", run_verify);
  CLI::App* copy = command("cp", "Copy a file or a folder, between drives and servers", run_copy);
  copy->add_option("SOURCE", arguments.path, "A path or a URL")->required();
  copy->add_option("DESTINATION", arguments.destination, "A path or an s3:// URL")->required();
  CLI::App* convert =
      command("convert", "Write a model of any format as safetensors with checksums", run_convert);
  convert->add_option("SOURCE", arguments.path, "A model's file, index or folder")->required();
  convert->add_option("OUT", arguments.destination, "A file or a folder, as a path or an s3:// URL")
      ->required();
  convert->add_option("--max-shard-size", arguments.max_shard_size,
                      "Write shards of this size, such as 5GB, and an index into the folder OUT");
  convert->add_option("--strip-prefix", arguments.strip_prefix,
                      "Remove this from the start of names, such as 'state_dict.'");
  add_pack_commands(app, arguments);
  add_cache_commands(app, arguments);
  CLI::App* demo = command("demo", "Generate a model in a temporary folder, and load it", run_demo);
  add_doctor_options(
      *command("doctor", "Say whether DMA works here, why not, and whether it would pay",
               run_doctor),
      arguments);
  CLI::App* bench = command("bench", "Measure the ceilings and the routes of a drive", run_bench);
  add_bench_options(*bench, arguments);
  command("run",
          "Run '-- PROGRAM ...' with Headrace serving its PyTorch, safetensors and cuFile calls",
          run_program)
      ->add_option("--report", arguments.report, "Write the routes to this file, as JSON");
  command("version", "Print the version, and what this build can use", run_version);

  for (CLI::App* reader : {load, inspect, verify}) {
    reader
        ->add_option("SOURCE", arguments.source,
                     "A model's files, index or folder, as paths or URLs")
        ->required();
  }
  for (CLI::App* loader : {load, demo, bench}) {
    loader->add_option("--device", arguments.device, "auto (a GPU if there is one), cpu or cuda:N");
  }
  load->add_option("--require", arguments.require,
                   "Use only this route: direct, staged, cached, mapped or remote");
  load->add_flag("--cold", arguments.cold, "Drop the files from the page cache first");
  for (CLI::App* selector : {load, convert}) {
    selector->add_option("--dtype", arguments.dtype,
                         "Convert floating-point tensors, as to BF16 or F32");
    selector->add_option("--name", arguments.names, "Take only this name or glob; may be repeated")
        ->allow_extra_args(false);
  }
  demo->add_option("--size", arguments.demo_size, "The model's size, such as 2GB (default: 512MB)");
}

int run(int argc, char** argv) {
  if (argc > 1 && argv[1] == tools::doctor::probe_command)
    tools::doctor::run_probe({argv + 2, argv + argc});
  Arguments arguments;
  CLI::App app("Moves data between storage and GPU memory, and says which way it went.",
               "headrace");
  app.require_subcommand(1);
  app.set_version_flag("--version", std::string(version()));
  add_commands(app, arguments);
  // Hide the arguments after "--" from the parser: they belong to the program that is run.
  if (argc > 1 && argv[1] == std::string_view("run")) {
    char** const dashes = std::find(argv, argv + argc, std::string_view("--"));
    if (dashes != argv + argc) arguments.program.assign(dashes + 1, argv + argc);
    // With no "--", run_program says how to give a program.
    app.get_subcommand("run")->allow_extras(dashes == argv + argc);
    argc = static_cast<int>(dashes - argv);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    arguments.json = std::find(argv, argv + argc, std::string_view("--json")) != argv + argc;
    return report_error(arguments,
                        fmt::format("{}; see 'headrace --help'",
                                    without_secrets(error.what(), {argv, argv + argc})),
                        wrong_usage);
  } catch (const RequirementNotMet&) {
    return requirement_not_met;
  } catch (const Interrupted&) {
    die_of_interrupt();
  } catch (const Error& error) {
    return report_error(arguments, error.what(), status_of(error));
  } catch (const std::bad_alloc&) {
    const Error error = node::out_of_host_memory(
        storage::Location::redact(arguments.source.empty() ? arguments.path : arguments.source[0]));
    return report_error(arguments, error.what(), status_of(error));
  } catch (const std::exception& error) {
    return report_error(arguments, error.what(), failed);
  }
  if (std::fflush(stdout) == 0) return done;
  std::perror("headrace: cannot write the result");
  return failed;
}

}  // namespace

double rate_from(std::string_view text, std::string_view option) {
  if (text.ends_with("/s")) text.remove_suffix(2);
  return static_cast<double>(size_from(text, option));
}

std::uint64_t size_from(std::string_view text, std::string_view option) {
  if (const auto bytes = parse_bytes(text); bytes > 0U) return *bytes;
  throw Error(ErrorKind::argument,
              fmt::format("{} is '{}', but must be a size such as 512MiB or 2GB", option, text));
}

void run_version(const Arguments& arguments) {
  if (arguments.json) {
    return print_json({{"version", version()}, {"cuda", built_with_cuda()}, {"gpus", gpu_count()}});
  }
  fmt::print("headrace {} ({})\n", version(),
             built_with_cuda() ? fmt::format("built with CUDA; GPUs found: {}", gpu_count())
                               : "built without CUDA");
}

}  // namespace headrace::cli

// NOLINTNEXTLINE(bugprone-exception-escape): only if the options above clash
int main(int argc, char** argv) { return headrace::cli::run(argc, argv); }
