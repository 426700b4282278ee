// The commands. Each prints its result on standard output, or throws.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace headrace::cli {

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
  std::uint64_t demo_bytes = 512'000'000;

  std::vector<std::filesystem::path> paths() const { return {source.begin(), source.end()}; }
};

void run_load(const Arguments& arguments);
void run_inspect(const Arguments& arguments);
void run_verify(const Arguments& arguments);
void run_demo(const Arguments& arguments);
/// Ends the process with the program's status.
void run_program(const Arguments& arguments);
void run_version(const Arguments& arguments);

}  // namespace headrace::cli
