#include "telemetry/diagnose.hpp"

#include <numeric>
#include <optional>

#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::telemetry {
namespace {

double ratio(auto part, auto whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

bool is_about(double a, double b) { return a <= 1.25 * b && b <= 1.25 * a; }

bool waits_for_drive(const Traffic& traffic) {
  return traffic.route != Route::cached && traffic.route != Route::mapped;
}

std::optional<Reason> latency_rising(const Traffic& traffic, const History& history) {
  constexpr std::uint64_t min_chunks = 32;
  constexpr std::size_t min_windows = 4;
  if (!waits_for_drive(traffic) || history.size() < min_windows) return std::nullopt;
  Window early;
  Window late;
  auto first = history.begin();
  auto last = history.rbegin();
  for (std::size_t i = 0; i < std::max<std::size_t>(2, history.size() / 4); ++i) {
    early.add(first++->second);
    late.add(last++->second);
  }
  if (std::min(early.chunks, late.chunks) < min_chunks) return std::nullopt;
  const double depth = ratio(late.depths, late.chunks);
  const double before = ratio(early.seconds, early.chunks);
  const double now = ratio(late.seconds, late.chunks);
  if (now < 1.5 * before || !is_about(depth, ratio(early.depths, early.chunks)) ||
      !is_about(ratio(late.bytes, late.chunks), ratio(early.bytes, early.chunks))) {
    return std::nullopt;
  }
  return Reason{
      "latency_rising",
      fmt::format("The latency of {}s on {} rose from {:.3g} to {:.3g} ms, at the same "
                  "size and a steady depth of {:.0f}.",
                  traffic.direction, traffic.mount, before * 1e3, now * 1e3, depth),
      traffic.route == Route::remote
          ? "The server or the network has other users, or holds this one back."
          : "The drive is hot, shared or out of burst credit. 'headrace doctor' shows its "
            "temperature, and 'iostat -x' its other users."};
}

std::optional<Reason> tiny_reads(const Traffic& traffic) {
  constexpr std::uint64_t min_reads = 1000;
  if (traffic.direction != "read" || traffic.operations < min_reads) return std::nullopt;
  const std::uint64_t mean = traffic.storage_bytes / traffic.operations;
  if (mean >= 64 * KiB) return std::nullopt;
  return Reason{
      "tiny_reads",
      fmt::format("The {} {} reads from {} average {}, so their fixed cost limits them.",
                  traffic.operations, to_string(traffic.route), traffic.mount, format_bytes(mean)),
      "Read 1 MiB or more at a time, or pass many ranges to one readv."};
}

std::optional<Reason> queue_starved(const Traffic& traffic, const Stats& stats) {
  constexpr std::uint64_t min_chunks = 200;
  const auto& counts = traffic.queue_depth.counts;
  const std::uint64_t chunks = std::reduce(counts.begin(), counts.end());
  if (traffic.direction != "read" || !waits_for_drive(traffic) || chunks < min_chunks) {
    return std::nullopt;
  }
  const double depth = ratio(traffic.queue_depth.sum, chunks);
  // A shallow queue is no trouble while nobody waits for it.
  if (depth >= 2 || stats.caller_wait_seconds < traffic.storage_latency.sum / 2 / depth) {
    return std::nullopt;
  }
  return Reason{
      "queue_starved",
      fmt::format("Callers wait for {}, but only {:.1f} reads are in flight on it.", traffic.mount,
                  depth),
      traffic.route == Route::remote
          ? "Start more reads before waiting for the first, and check the option connections."
          : "Start more reads before waiting for the first, and check the option queue_depth. "
            "'headrace bench' shows the depth that the drive needs."};
}

// Copying from the page cache takes up to 0.6 s/GB on a busy host, and O_DIRECT far less.
std::optional<Reason> system_time_high(const Stats& stats) {
  const double cost = ratio(stats.system_seconds * 1e9, stats.bytes);
  if (stats.bytes == 0 || stats.system_seconds < 1 || cost < 1 ||
      stats.system_seconds < 2 * stats.user_seconds) {
    return std::nullopt;
  }
  return Reason{"system_time_high",
                fmt::format("Headrace's threads spend {:.1f} s in the kernel for each GB, so a "
                            "core moves only {:.2f} GB/s.",
                            cost, 1 / cost),
                "Look for cold reads through the page cache, memory pressure, or a file system "
                "that encrypts, compresses or runs on FUSE."};
}

}  // namespace

std::vector<Reason> diagnose(const Stats& stats, std::span<const History> histories) {
  std::vector<Reason> found;
  const auto note = [&](std::optional<Reason> reason) {
    if (reason) found.push_back(std::move(*reason));
  };
  for (std::size_t i = 0; i < stats.traffic.size(); ++i) {
    note(latency_rising(stats.traffic[i], histories[i]));
    note(tiny_reads(stats.traffic[i]));
    note(queue_starved(stats.traffic[i], stats));
  }
  note(system_time_high(stats));
  return found;
}

}  // namespace headrace::telemetry
