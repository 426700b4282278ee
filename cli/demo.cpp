#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <random>

#include "headrace/headrace.hpp"
#include "load.hpp"
#include "temporary_folder.hpp"
#include "terminal.hpp"

namespace headrace::cli {
namespace {

namespace fs = std::filesystem;

// Layers of random BF16, of at least `bytes` in all.
void write_model(const fs::path& path, std::uint64_t bytes) {
  constexpr std::uint64_t side = 2048;
  constexpr std::uint64_t layer_bytes = side * side * 2;
  if (bytes + layer_bytes > fs::space(path.parent_path()).available ||
      bytes + layer_bytes < bytes) {
    throw Error(ErrorKind::storage,
                fmt::format("{}: has no room for {}; lower --size or set TMPDIR",
                            path.parent_path().parent_path().string(), format_bytes(bytes)));
  }
  const std::uint64_t layers = std::max<std::uint64_t>(1, (bytes + layer_bytes - 1) / layer_bytes);
  nlohmann::json entries;
  for (std::uint64_t i = 0; i < layers; ++i) {
    entries[fmt::format("layers.{}.weight", i)] = {
        {"dtype", "BF16"},
        {"shape", {side, side}},
        {"data_offsets", {i * layer_bytes, (i + 1) * layer_bytes}}};
  }
  std::string header = entries.dump();
  header.append((8 - header.size() % 8) % 8, ' ');
  const std::uint64_t header_size = header.size();

  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&header_size), sizeof header_size) << header;
  ProgressLine progress("Writing");
  std::mt19937_64 random(std::random_device{}());
  std::vector<std::uint64_t> layer(layer_bytes / sizeof(std::uint64_t));
  for (std::uint64_t i = 0; i < layers && file; ++i) {
    progress.update(i * layer_bytes, layers * layer_bytes);
    std::ranges::generate(layer, std::ref(random));
    file.write(reinterpret_cast<const char*>(layer.data()), layer_bytes);
  }
  if (!file.flush())
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
}

}  // namespace

void run_demo(const Arguments& arguments) {
  catch_interrupts();
  mention_missing_gpu(arguments);
  // /tmp is often in memory, where no load is cold.
  const TemporaryFolder folder("/var/tmp");
  Arguments load = arguments;
  load.source = {folder.path() / "model.safetensors"};
  write_model(load.source[0], size_from(arguments.demo_size, "--size"));

  const LoadResult warm = timed_load(load);
  load.cold = true;
  const LoadResult cold = timed_load(load);
  if (arguments.json) {
    Json json = Json::parse(warm.report.to_json());
    json["cold"] = Json::parse(cold.report.to_json());
    return print_json(json);
  }
  fmt::print("{}\n", bold("A generated model, from the page cache"));
  print_result(warm);
  fmt::print("{}\n", bold("The same model, from the drive"));
  print_result(cold);
}

}  // namespace headrace::cli
