// The `cache` commands: ls, fill and prune.
#include <fmt/chrono.h>
#include <sys/resource.h>

#include <ranges>

#include "headrace/error.hpp"
#include "reporting.hpp"
#include "terminal.hpp"
#include "tools/copy/cache.hpp"

namespace headrace::cli {
namespace {

using Objects = std::vector<tools::copy::CachedObject>;

std::uint64_t disk_bytes(const Objects& objects) {
  std::uint64_t total = 0;
  for (const auto& object : objects) total += object.disk_bytes;
  return total;
}

Json describe(const Objects& objects) {
  return json_list(objects | std::views::reverse, [](const auto& object) -> Json {
    return {{"url", object.url},
            {"size", object.size},
            {"cached_bytes", object.cached_bytes},
            {"disk_bytes", object.disk_bytes},
            {"used_at", object.used_at}};
  });
}

std::string summary_of(const Objects& objects) {
  return fmt::format("{} object{}, {}", objects.size(), objects.size() == 1 ? "" : "s",
                     format_bytes(disk_bytes(objects)));
}

void raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

void run_cache_list(const Arguments& arguments) {
  const auto [folder, bound, objects] = tools::copy::cache_contents();
  if (arguments.json) {
    return print_json({{"folder", folder.empty() ? Json() : Json(folder)},
                       {"cache_size", bound},
                       {"disk_bytes", disk_bytes(objects)},
                       {"objects", describe(objects)}});
  }
  if (folder.empty()) return fmt::print("There is no cache. Set HEADRACE_CACHE_DIR to a folder.\n");
  for (const auto& object : objects | std::views::reverse) {
    fmt::print("{:%F %R}  {:>9}  {:>3}%  {}\n",
               fmt::localtime(static_cast<std::time_t>(object.used_at)), format_bytes(object.size),
               100 * object.cached_bytes / std::max<std::uint64_t>(1, object.size),
               object.url.empty() ? "(damaged)" : printable(object.url));
  }
  fmt::print("{}\n", bold(fmt::format("{} of at most {}, in {}", summary_of(objects),
                                      format_bytes(bound), printable(folder))));
}

void run_cache_fill(const Arguments& arguments) {
  raise_descriptor_limit();
  run_copying(arguments, "Filling", "Cached", [&](const tools::copy::CopyProgress& progress) {
    return tools::copy::fill_cache(arguments.paths(), progress);
  });
}

void run_cache_prune(const Arguments& arguments) {
  std::optional<std::uint64_t> size;
  if (!arguments.cache_size.empty()) {
    size = parse_bytes(arguments.cache_size) == 0U ? 0 : size_from(arguments.cache_size, "--size");
  }
  const Objects removed = tools::copy::prune_cache(size);
  const Objects kept = tools::copy::cache_contents().objects;
  if (arguments.json)
    return print_json({{"removed", describe(removed)}, {"disk_bytes", disk_bytes(kept)}});
  fmt::print("Removed {}; kept {}\n", summary_of(removed), summary_of(kept));
}

}  // namespace headrace::cli
