// The subcommands of `headrace`, and their parsed arguments. Each `run_` function prints its result
// on standard output, or throws.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "headrace/doctor.hpp"
#include "headrace/reader.hpp"

namespace headrace::cli {

struct DoctorArguments {
  std::string topology;
  std::string from;
  std::string capture;
  std::string consumer;
  double deadline = DoctorOptions().deadline;
};

struct BenchArguments {
  std::string size;
  std::string model;
  std::string html;
  std::optional<std::string> tune;
  std::optional<double> seconds;
};

struct PackArguments {
  std::string codec = "ans";
  bool estimate = false;
  std::string storage_rate = "3GB/s";
};

struct Arguments {
  bool json = false;
  std::vector<std::string> source;
  std::string device = "auto";
  std::string require;
  std::string dtype;
  std::vector<std::string> names;
  std::vector<std::string> program;
  std::string report;
  bool cold = false;
  std::string demo_size = "512MB";
  std::string path;
  std::string destination;
  std::string cache_size;
  std::string max_shard_size;
  std::string strip_prefix;
  DoctorArguments doctor;
  BenchArguments bench;
  PackArguments pack;

  std::vector<std::filesystem::path> paths() const { return {source.begin(), source.end()}; }
};

/// Thrown when --require is not met, after the command has printed why.
struct RequirementNotMet : std::exception {};

/// Parses a size above 0, or throws an error that names `option`.
std::uint64_t size_from(std::string_view text, std::string_view option);
/// Like `size_from`, for bytes per second. The text may end in "/s".
double rate_from(std::string_view text, std::string_view option);
/// The device that --device names. "auto" is a GPU if there is one.
DeviceId device_from(const Arguments& arguments);
/// The size of all of a model's tensors.
std::uint64_t total_bytes(const Reader& reader);

void run_load(const Arguments& arguments);
void run_inspect(const Arguments& arguments);
void run_verify(const Arguments& arguments);
void run_convert(const Arguments& arguments);
void run_copy(const Arguments& arguments);
void run_pack(const Arguments& arguments);
void run_unpack(const Arguments& arguments);
void run_cache_list(const Arguments& arguments);
void run_cache_fill(const Arguments& arguments);
void run_cache_prune(const Arguments& arguments);
void run_demo(const Arguments& arguments);
void run_doctor(const Arguments& arguments);
void run_bench(const Arguments& arguments);
/// `headrace run`. Ends the process with the exit status of the program that it ran.
void run_program(const Arguments& arguments);
void run_version(const Arguments& arguments);

}  // namespace headrace::cli
