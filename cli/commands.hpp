// The commands. Each prints its result on standard output, or throws.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "headrace/doctor.hpp"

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
  std::string codec = "zstd";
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
  DoctorArguments doctor;
  BenchArguments bench;
  PackArguments pack;

  std::vector<std::filesystem::path> paths() const { return {source.begin(), source.end()}; }
};

/// For a command that has printed its result, and so said why.
struct RequirementNotMet : std::exception {};

/// Throws an error that names the option, unless the text is a size above 0.
std::uint64_t size_from(std::string_view text, std::string_view option);
/// The same, in bytes a second. It may end in "/s".
double rate_from(std::string_view text, std::string_view option);

void run_load(const Arguments& arguments);
void run_inspect(const Arguments& arguments);
void run_verify(const Arguments& arguments);
void run_copy(const Arguments& arguments);
void run_pack(const Arguments& arguments);
void run_unpack(const Arguments& arguments);
void run_cache_list(const Arguments& arguments);
void run_cache_fill(const Arguments& arguments);
void run_cache_prune(const Arguments& arguments);
void run_demo(const Arguments& arguments);
void run_doctor(const Arguments& arguments);
void run_bench(const Arguments& arguments);
/// Ends the process with the program's status.
void run_program(const Arguments& arguments);
void run_version(const Arguments& arguments);

}  // namespace headrace::cli
