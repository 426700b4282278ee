#include "load.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "headrace/detail/files.hpp"
#include "headrace/detail/objects.hpp"
#include "headrace/headrace.hpp"
#include "reporting.hpp"
#include "terminal.hpp"

namespace headrace::cli {
namespace {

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
    if (!options.dtype) {
      throw Error(
          ErrorKind::argument,
          fmt::format("unknown dtype '{}'; use one such as BF16, F16 or F32", arguments.dtype));
    }
  }
  options.device = device_from(arguments);
  return options;
}

// Pages that stay, as those of tmpfs do, show in the report as the route `cached`.
void drop_from_page_cache(const Source& source) {
  const Reader reader(source, {.device = DeviceId()});
  for (const auto& path : reader.files()) detail::drop_from_page_cache(path);
  if (std::ranges::none_of(reader.files(), detail::names_url)) return;
  for (const auto& object : detail::cache_contents().objects) {
    if (std::ranges::count(reader.files(), std::filesystem::path(object.url)) > 0)
      detail::drop_from_page_cache(object.file);
  }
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

LoadResult timed_load(const Arguments& arguments) {
  LoadOptions options = options_from(arguments);
  const Source source(arguments.paths());
  // An empty load starts CUDA, which takes longer than most loads and would hide their rate.
  if (!options.device->is_host())
    load(source, {.device = options.device, .names = std::vector<std::string>()});
  if (arguments.cold) drop_from_page_cache(source);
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

void run_load(const Arguments& arguments) {
  const LoadResult result = timed_load(arguments);
  if (arguments.json) return print_json(Json::parse(result.report.to_json()));
  mention_missing_gpu(arguments);
  print_result(result);
}

}  // namespace headrace::cli
