// The commands that read a model: `load`, `demo`, `inspect` and `convert`.
#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <random>

#include "commands.hpp"
#include "engine/report_json.hpp"
#include "format/gguf/gguf.hpp"
#include "format/torch/unpickler.hpp"
#include "headrace/headrace.hpp"
#include "model/model_reader.hpp"
#include "reporting.hpp"
#include "storage/location.hpp"
#include "temporary_folder.hpp"
#include "terminal.hpp"
#include "tools/convert.hpp"
#include "tools/copy/cache.hpp"
#include "util/error.hpp"
#include "util/files.hpp"

namespace headrace::cli {
namespace {

namespace fs = std::filesystem;

struct LoadResult {
  Report report;
  std::size_t tensors = 0;
};

bool falls_back_to_host(const Arguments& arguments) {
  return arguments.device == "auto" && gpu_count() == 0;
}

LoadOptions options_from(const Arguments& arguments) {
  LoadOptions options;
  if (!arguments.require.empty()) options.require = parse_route(arguments.require);
  if (!arguments.names.empty()) options.names = arguments.names;
  if (!arguments.dtype.empty()) {
    std::string name = arguments.dtype;
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
    // As the frameworks spell them, such as "bfloat16".
    if (const auto at = name.find("FLOAT"); at != std::string::npos) name.replace(at, 5, "F");
    options.dtype = find_dtype(name);
    if (!options.dtype)
      fail(ErrorKind::argument, "unknown dtype '{}'; use one such as BF16, F16 or F32",
           arguments.dtype);
  }
  return options;
}

// Pages that cannot be dropped, such as those of tmpfs, show in the report as the route `cached`.
void drop_model_from_page_cache(const Source& source) {
  const Reader reader(source, {.device = DeviceId()});
  bool has_remote_files = false;
  for (const auto& file : reader.files()) {
    const storage::Location location = storage::Location::from_text(file);
    if (location.is_local()) drop_from_page_cache(location.path());
    has_remote_files |= location.is_remote();
  }
  if (!has_remote_files) return;
  for (const auto& object : tools::copy::cache_contents().objects) {
    if (std::ranges::count(reader.files(), std::filesystem::path(object.url)) > 0)
      drop_from_page_cache(object.file);
  }
}

// Loads the model with a progress line, and frees it again.
LoadResult timed_load(const Arguments& arguments) {
  LoadOptions options = options_from(arguments);
  options.device = device_from(arguments);
  const Source source(arguments.paths());
  const auto unpickler = format::torch::keep_unpickler();  // the source may be opened three times
  // An empty load starts CUDA, which takes longer than most loads and would hide their rate.
  if (!options.device->is_host())
    load(source, {.device = options.device, .names = std::vector<std::string>()});
  if (arguments.cold) drop_model_from_page_cache(source);
  catch_interrupts();
  ProgressLine progress("Loading");
  options.progress = [&](std::uint64_t done, std::uint64_t total) { progress.update(done, total); };
  const Loaded loaded = load(source, options);
  check_interrupt();
  return {loaded.report, loaded.tensors.size()};
}

void print_result(const LoadResult& result) {
  const Report& report = result.report;
  fmt::print("Loaded {} tensors, {}, into {} in {:.3f} s: {}\n", result.tensors,
             format_bytes(report.bytes), report.device == "cpu" ? "host memory" : report.device,
             report.seconds, rate_of(report));
  if (report.verified) fmt::print("  Verified against its checksums\n");
  for (const auto& [place, bytes] : report.decoded) {
    fmt::print("  Decoded on {}: {}; read from storage: {}\n", place, format_bytes(bytes),
               format_bytes(report.storage_bytes));
  }
  fmt::print("{}", describe_routes(report));
}

void mention_missing_gpu(const Arguments& arguments) {
  if (arguments.json || !falls_back_to_host(arguments)) return;
  fmt::print("{}, so the model goes into host memory.\n",
             built_with_cuda() ? "There is no GPU" : "This build has no CUDA and can use no GPU");
}

// Writes a model of at least `bytes`, made of layers of random BF16 values.
void write_model(const fs::path& path, std::uint64_t bytes) {
  constexpr std::uint64_t side = 2048;
  constexpr std::uint64_t layer_bytes = side * side * 2;
  if (bytes + layer_bytes > fs::space(path.parent_path()).available ||
      bytes + layer_bytes < bytes) {
    fail(ErrorKind::storage, "{}: has no room for {}; lower --size or set TMPDIR",
         path.parent_path().parent_path().string(), format_bytes(bytes));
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

Json describe(const Reader& reader) {
  Json files = Json::array();
  for (const auto& file : reader.files()) files.push_back(file.string());
  Json tensors = Json::array();
  for (const TensorInfo& tensor : reader.tensors()) {
    if (const std::string* fault = reader.model().fault_of(tensor.name)) {
      tensors.push_back({{"name", tensor.name}, {"unreadable", *fault}});
      continue;
    }
    tensors.push_back({{"name", tensor.name},
                       {"dtype", to_string(tensor.dtype)},
                       {"shape", tensor.shape},
                       {"bytes", tensor.bytes()}});
  }
  return {{"bytes", total_bytes(reader)},
          {"files", files},
          {"metadata", reader.metadata().value_or(Metadata())},
          {"tensors", tensors}};
}

}  // namespace

DeviceId device_from(const Arguments& arguments) {
  if (falls_back_to_host(arguments)) return {};
  return DeviceId::parse(arguments.device == "auto" ? "cuda" : arguments.device);
}

std::uint64_t total_bytes(const Reader& reader) {
  std::uint64_t total = 0;
  for (const TensorInfo& tensor : reader.tensors()) total += tensor.bytes();
  return total;
}

void run_load(const Arguments& arguments) {
  const LoadResult result = timed_load(arguments);
  if (arguments.json) return print_json(engine::report_json(result.report));
  mention_missing_gpu(arguments);
  print_result(result);
}

void run_demo(const Arguments& arguments) {
  catch_interrupts();
  mention_missing_gpu(arguments);
  // /tmp is often a tmpfs, from which no load is cold.
  const TemporaryFolder folder("/var/tmp");
  Arguments load = arguments;
  load.source = {folder.path() / "model.safetensors"};
  write_model(load.source[0], size_from(arguments.demo_size, "--size"));

  const LoadResult warm = timed_load(load);
  load.cold = true;
  const LoadResult cold = timed_load(load);
  if (arguments.json) {
    Json json = engine::report_json(warm.report);
    json["cold"] = engine::report_json(cold.report);
    return print_json(json);
  }
  fmt::print("{}\n", bold("A generated model, from the page cache"));
  print_result(warm);
  fmt::print("{}\n", bold("The same model, from the drive"));
  print_result(cold);
}

void run_convert(const Arguments& arguments) {
  tools::ConvertOptions options{options_from(arguments), arguments.strip_prefix};
  if (!arguments.max_shard_size.empty())
    options.max_shard_size = size_from(arguments.max_shard_size, "--max-shard-size");
  run_copying(arguments, "Converting", "Wrote", [&](const tools::copy::CopyProgress& progress) {
    options.load.progress = progress;
    return tools::convert(arguments.path, storage::Location::parse(arguments.destination), options);
  });
}

void run_inspect(const Arguments& arguments) {
  const Reader reader(arguments.paths(), {.device = DeviceId()});
  if (arguments.json) return print_json(describe(reader));
  constexpr std::size_t max_name_width = 72;
  std::size_t width = 0;
  for (const TensorInfo& tensor : reader.tensors())
    width = std::clamp(tensor.name.size(), width, max_name_width);
  Metadata metadata = reader.metadata().value_or(Metadata());
  for (const TensorInfo& tensor : reader.tensors()) {
    if (const std::string* fault = reader.model().fault_of(tensor.name)) {
      fmt::print("{:<{}}  cannot be read: it {}\n", printable(tensor.name), width,
                 printable(*fault));
      continue;
    }
    const auto type = metadata.extract(std::string(format::gguf::tensor_type_prefix) + tensor.name);
    fmt::print("{:<{}}  {:<7}  {:>9}  [{}]{}\n", printable(tensor.name), width,
               to_string(tensor.dtype), format_bytes(tensor.bytes()), fmt::join(tensor.shape, ", "),
               type ? "  blocks of " + printable(type.mapped()) : "");
  }
  constexpr std::size_t max_value_size = 1000;  // a GGUF file's tokenizer takes megabytes
  for (const auto& [key, value] : metadata) {
    fmt::print("Metadata {}: {}{}\n", printable(key), printable(value.substr(0, max_value_size)),
               value.size() > max_value_size ? "... (--json shows all)" : "");
  }
  const std::size_t files = reader.files().size();
  fmt::print("{}\n",
             bold(fmt::format("{} tensors, {}, in {} file{}", reader.tensors().size(),
                              format_bytes(total_bytes(reader)), files, files == 1 ? "" : "s")));
}

}  // namespace headrace::cli
