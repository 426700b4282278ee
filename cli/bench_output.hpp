// What `bench` has found, for a terminal, a browser and a program.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "headrace/detail/bench.hpp"

namespace headrace::cli {

struct BenchResult {
  std::string path;
  std::string device;
  detail::Survey survey;  ///< Of a job file, only the measurements.
  bool is_job_file = false;
  std::vector<std::string> ignored;
  std::optional<detail::ModelSize> model;
  std::string config;  ///< That --tune wrote.
};

struct Table {
  std::string title;
  std::vector<std::string> headings;
  std::string alignment;  ///< '<' or '>' for each column.
  std::vector<std::vector<std::string>> rows;
};

/// What was measured, and what follows from it, in a few sentences.
std::vector<std::string> bench_summary(const BenchResult& result);
/// Those that have rows. The last has every measurement.
std::vector<Table> bench_tables(const BenchResult& result);

/// Such as "4 KiB".
std::string format_block(std::uint64_t bytes);
/// Such as "cached, cold".
std::string subject_of(const detail::Measurement& measurement);

void print_tables(const BenchResult& result);
std::string bench_page(const BenchResult& result);
nlohmann::ordered_json bench_json(const BenchResult& result);

}  // namespace headrace::cli
