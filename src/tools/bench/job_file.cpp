// The files that bench reads and writes: gdsio job files, and the config file of --tune.
#include <algorithm>
#include <array>
#include <cstdlib>

#include "node/json_text.hpp"
#include "node/settings.hpp"
#include "node/system.hpp"
#include "tools/bench/bench.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/files.hpp"
#include "util/text.hpp"

namespace headrace::tools::bench {
namespace {

namespace fs = std::filesystem;

constexpr auto used_keys = std::to_array<std::string_view>(
    {"xfer_type", "rw", "bs", "size", "runtime", "skip_bufregister", "random_seed",
     "unaligned_random", "start_offset", "alignment_size", "gpu_dev_id", "num_threads", "directory",
     "filename", "name", "fill_random"});
constexpr auto ignored_keys = std::to_array<std::string_view>(
    {"do_verify", "enable_nvlinks", "refill_buffer", "numa_node", "mem_type"});

struct Value {
  std::string text;
  std::string origin;  // the file, the line and the key

  [[noreturn]] void reject(std::string_view wanted) const {
    fail(ErrorKind::argument, "{} is {}, but must be {}", origin, quote(text), wanted);
  }

  std::uint64_t number(std::uint64_t min, std::uint64_t max) const {
    const auto value = parse_number<std::uint64_t>(text);
    if (value && *value >= min && *value <= max) return *value;
    reject(fmt::format("a whole number from {} to {}", min, max));
  }

  // K, M and G are powers of 1024 here.
  std::uint64_t size_in(std::string_view part) const {
    std::string word = lower_case(trim(part));
    for (const std::string_view ending : {"ib", "b"}) {
      if (word.ends_with(ending)) word.resize(word.size() - ending.size());
    }
    if (!word.empty() && std::string_view("kmgt").find(word.back()) != std::string_view::npos) {
      word += "ib";
    }
    const auto bytes = parse_bytes(word);
    if (!bytes || *bytes > MiB * MiB * KiB) reject("a size such as 4K, 1M or 2G");
    return *bytes;
  }
};

struct Section {
  std::string name;
  std::map<std::string, Value, std::less<>> values;

  const Value* find(std::string_view key) const {
    const auto found = values.find(key);
    return found == values.end() ? nullptr : &found->second;
  }
  std::uint64_t number(std::string_view key, std::uint64_t min, std::uint64_t max) const {
    const Value* value = find(key);
    return value != nullptr ? value->number(min, max) : min;
  }
  std::uint64_t size(std::string_view key) const {
    const Value* value = find(key);
    return value != nullptr ? value->size_in(value->text) : 0;
  }
};

bool is_blank(std::string_view line) {
  return line.empty() || line.starts_with('#') || line.starts_with(';');
}

void check_key(const std::string& key, std::string_view place) {
  if (key == "rdma_url") fail(ErrorKind::argument, "{}: rdma_url is not supported", place);
  std::vector<std::string_view> keys(used_keys.begin(), used_keys.end());
  keys.insert(keys.end(), ignored_keys.begin(), ignored_keys.end());
  const std::string_view nearest = nearest_word(key, keys);
  if (key == nearest) return;
  fail(ErrorKind::argument, "{}: unknown key {}; did you mean '{}'?", place, quote(key), nearest);
}

void add_value(Section& section, std::string_view line, const std::string& place) {
  const std::size_t equals = line.find('=');
  if (equals == std::string_view::npos) {
    fail(ErrorKind::argument, "{}: {} is neither a [section] nor key=value", place, quote(line));
  }
  const std::string key = lower_case(trim(line.substr(0, equals)));
  check_key(key, place);
  std::string text(trim(line.substr(equals + 1)));
  if (text.size() > 1 && text.starts_with('"') && text.ends_with('"'))
    text = text.substr(1, text.size() - 2);
  if (text.starts_with('$')) {
    const char* value = std::getenv(text.c_str() + 1);
    if (value == nullptr) fail(ErrorKind::argument, "{}: {} is not set", place, quote(text));
    text = value;
  }
  section.values[key] = {text, fmt::format("{}: {}", place, key)};
}

// Splits a job file into sections. The first is [global].
std::vector<Section> read_sections(std::string_view text, const std::string& file) {
  std::vector<Section> sections(1);
  std::size_t current = 0;
  std::size_t number = 0;
  for (const std::string_view whole : split(text, '\n')) {
    const std::string_view line = trim(whole);
    const std::string place = fmt::format("{}: line {}", file, ++number);
    if (is_blank(line)) continue;
    if (!line.starts_with('[') || !line.ends_with(']')) {
      add_value(sections[current], line, place);
      continue;
    }
    const std::string name(trim(line.substr(1, line.size() - 2)));
    current = lower_case(name) == "global" ? 0 : sections.size();
    if (current != 0) sections.push_back({name});
  }
  return sections;
}

void read_blocks(const Value& value, Workload& workload) {
  const auto parts = split(value.text, ':');
  workload.block = value.size_in(parts[0]);
  if (parts.size() == 3) {
    workload.max_block = value.size_in(parts[1]);
    workload.block_step = value.size_in(parts[2]);
  }
  const bool is_range = workload.block_step > 0 && workload.max_block >= workload.block;
  if (workload.block == 0 || (parts.size() != 1 && !is_range)) {
    value.reject("a size, or least:most:step");
  }
}

Workload workload_of(const Section& section) {
  Workload workload{.depth = static_cast<unsigned>(section.number("num_threads", 1, 1024)),
                    .offset = section.size("start_offset"),
                    .size = section.size("size"),
                    .seconds = static_cast<double>(section.number("runtime", 0, 1'000'000)),
                    .seed = section.number("random_seed", 0, UINT64_MAX),
                    .alignment = section.size("alignment_size")};
  const Value& pattern = *section.find("rw");
  std::string word = lower_case(pattern.text);
  workload.random = word.starts_with("rand");
  if (workload.random) word.erase(0, 4);
  workload.writes = word == "write";
  if (!workload.writes && word != "read") pattern.reject("read, write, randread or randwrite");
  read_blocks(*section.find("bs"), workload);
  if (workload.size < std::max(workload.block, workload.max_block)) {
    section.find("size")->reject("at least bs");
  }
  if (section.number("unaligned_random", 0, 1) == 1) workload.alignment = 1;
  if (workload.seconds == 0) workload.max_bytes = workload.size;
  return workload;
}

fs::path folder_of(const Value& filename) {
  std::error_code error;
  if (fs::is_other(filename.text, error))
    filename.reject("a file, since no device is written here");
  const fs::path real = fs::weakly_canonical(filename.text, error);
  return (error ? fs::path(filename.text) : real).parent_path();
}

BenchJob job_of(const Section& section, const std::string& file) {
  const auto missing = [&](std::string_view what) {
    fail(ErrorKind::argument, "{}: the job {} has no {}", file, quote(section.name), what);
  };
  for (const auto* key : {"rw", "bs", "size"}) {
    if (section.find(key) == nullptr) missing(key);
  }
  const Value* directory = section.find("directory");
  const Value* filename = section.find("filename");
  if (directory == nullptr && filename == nullptr) missing("directory or filename");

  constexpr std::array routes{Route::direct, Route::staged, Route::staged, Route::staged,
                              Route::cached, Route::direct, Route::direct, Route::direct};
  constexpr std::uint64_t host_only = 1;
  const std::uint64_t type = section.number("xfer_type", 0, routes.size() - 1);
  const auto gpu = static_cast<int>(section.number("gpu_dev_id", 0, 1023));
  return {section.name,
          directory != nullptr ? fs::path(directory->text) : folder_of(*filename),
          type == host_only ? DeviceId() : DeviceId::cuda(gpu),
          routes.at(type),
          section.number("skip_bufregister", 0, 1) == 0,
          workload_of(section)};
}

bool is_job_file(const fs::path& path, std::string_view text) {
  if (path.extension() == ".gdsio") return true;
  const auto lines = split(text, '\n');
  return std::ranges::any_of(lines, [](auto line) { return lower_case(trim(line)) == "[global]"; });
}

nlohmann::json read_config(const fs::path& path) {
  const auto text = read_small_file(path);
  if (!text && errno != ENOENT) throw system_failure(path.string(), "read", errno);
  if (!text || trim(*text).empty()) return nlohmann::json::object();
  return node::parse_json_object(*text, path.string(), ErrorKind::argument);
}

}  // namespace

std::optional<JobFile> read_job_file(const fs::path& path) {
  const std::string file = path.string();
  auto text = read_small_file(path);
  if (!text && (errno != EFBIG || is_job_file(path, ""))) throw system_failure(file, "read", errno);
  if (!text) return std::nullopt;
  refuse_utf16(*text, file, ErrorKind::argument);
  if (text->find('\n') == std::string::npos) std::ranges::replace(*text, '\r', '\n');
  if (!is_job_file(path, *text)) return std::nullopt;

  std::vector<Section> sections = read_sections(*text, file);
  if (sections.size() == 1) fail(ErrorKind::argument, "{}: has no [job] section", file);
  JobFile result;
  for (Section& section : std::span(sections).subspan(1)) {
    section.values.insert(sections[0].values.begin(), sections[0].values.end());
    result.jobs.push_back(job_of(section, file));
  }
  for (const std::string_view key : ignored_keys) {
    const auto sets = [&](const Section& section) {
      const Value* value = section.find(key);
      return value != nullptr && (value->text != "0" || key == "numa_node");
    };
    if (std::ranges::any_of(sections, sets)) result.ignored.emplace_back(key);
  }
  return result;
}

void check_config(const fs::path& path) {
  check_replaceable(path);
  const nlohmann::json config = read_config(path);
  // Validate the options, so that an unrelated JSON file is not overwritten.
  Options options;
  node::set_options(options, config, path.string());
}

void update_config(const fs::path& path, const std::map<std::string, std::uint64_t>& options) {
  nlohmann::json config = read_config(path);
  config.update(options);
  replace_file(path, config.dump(2) + '\n');
}

}  // namespace headrace::tools::bench
