// The results of `headrace bench` as text, as an HTML page and as JSON.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "tools/bench/bench.hpp"

namespace headrace::cli {

struct BenchResult {
  std::string path;
  std::string device;
  tools::bench::Survey survey;  ///< For a job file, only `measurements` is filled in.
  bool is_job_file = false;
  std::vector<std::string> ignored;
  std::optional<tools::bench::ModelSize> model;
  std::string config;  ///< The config file that --tune wrote, if any.
};

struct Table {
  std::string title;
  std::vector<std::string> headings;
  std::string alignment;  ///< '<' or '>' for each column.
  std::vector<std::vector<std::string>> rows;
};

/// A few sentences on what was measured and what follows from it.
std::vector<std::string> bench_summary(const BenchResult& result);
/// The tables that have rows. The last one lists every measurement.
std::vector<Table> bench_tables(const BenchResult& result);

/// Such as "4 KiB".
std::string format_block(std::uint64_t bytes);
/// Such as "cached, cold".
std::string subject_of(const tools::bench::Measurement& measurement);

void print_tables(const BenchResult& result);
std::string bench_page(const BenchResult& result);
nlohmann::ordered_json bench_json(const BenchResult& result);

}  // namespace headrace::cli
