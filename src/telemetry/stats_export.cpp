// Stats as JSON and in Prometheus's text format.
#include <fmt/core.h>

#include <set>

#include "headrace/error.hpp"
#include "headrace/stats.hpp"
#include "util/json_output.hpp"

namespace headrace {
namespace {

std::string label(std::string_view name, std::string_view value) {
  std::string text = std::string(name) + "=\"";
  for (const char c : printable(value)) {
    if (c == '\\' || c == '"') text += '\\';
    text += c;
  }
  return text + '"';
}

std::string labels_of(const Traffic& traffic) {
  return fmt::format("{},{},{},{}", label("device", traffic.device), label("mount", traffic.mount),
                     label("direction", traffic.direction),
                     label("route", to_string(traffic.route)));
}

class Exposition {
 public:
  explicit Exposition(const Stats& stats) : stats_(stats) {}

  void family(std::string_view name, std::string_view type, std::string_view help) {
    name_ = fmt::format("headrace_{}", name);
    text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name_, help, type);
  }

  void sample(std::string_view labels, auto value, std::string_view suffix = "") {
    const std::string braced = labels.empty() ? "" : fmt::format("{{{}}}", labels);
    text_ += fmt::format("{}{}{} {}\n", name_, suffix, braced, value);
  }

  void counter(std::string_view name, std::string_view help, std::uint64_t Traffic::* member) {
    family(name, "counter", help);
    for (const Traffic& traffic : stats_.traffic) sample(labels_of(traffic), traffic.*member);
  }

  void counter(std::string_view name, std::string_view help, std::string_view key,
               const std::map<std::string, std::uint64_t>& counts) {
    family(name, "counter", help);
    for (const auto& [value, count] : counts) sample(label(key, value), count);
  }

  void gauge(std::string_view name, std::string_view help, std::uint64_t PoolUse::* member) {
    family(name, "gauge", help);
    for (const PoolUse& pool : stats_.pools) sample(label("device", pool.device), pool.*member);
  }

  void histogram(std::string_view name, std::string_view help, Histogram Traffic::* member) {
    family(name, "histogram", help);
    for (const Traffic& traffic : stats_.traffic) {
      const auto& [bounds, counts, sum] = traffic.*member;
      const std::string labels = labels_of(traffic);
      std::uint64_t so_far = 0;
      for (std::size_t i = 0; i < counts.size(); ++i) {
        const std::string bound = i < bounds.size() ? fmt::format("{}", bounds[i]) : "+Inf";
        sample(labels + ',' + label("le", bound), so_far += counts[i], "_bucket");
      }
      sample(labels, sum, "_sum");
      sample(labels, so_far, "_count");
    }
  }

  const std::string& text() const { return text_; }

 private:
  const Stats& stats_;
  std::string name_;
  std::string text_;
};

Json describe(const Histogram& histogram) {
  return {{"bounds", histogram.bounds}, {"counts", histogram.counts}, {"sum", histogram.sum}};
}

Json describe(const Traffic& traffic) {
  return {{"device", traffic.device},
          {"mount", traffic.mount},
          {"direction", traffic.direction},
          {"route", to_string(traffic.route)},
          {"bytes", traffic.bytes},
          {"storage_bytes", traffic.storage_bytes},
          {"operations", traffic.operations},
          {"not_direct", traffic.not_direct},
          {"storage_latency", describe(traffic.storage_latency)},
          {"device_latency", describe(traffic.device_latency)},
          {"queue_depth", describe(traffic.queue_depth)}};
}

Json describe(const PoolUse& pool) {
  return {{"device", pool.device},
          {"capacity", pool.capacity},
          {"used", pool.used},
          {"peak", pool.peak}};
}

}  // namespace

std::string Stats::to_json() const {
  const auto each = [](const auto& item) { return describe(item); };
  return ascii_text({{"bytes", bytes},
                     {"operations", operations},
                     {"routes", by_route(routes)},
                     {"devices", devices},
                     {"not_direct", not_direct},
                     {"not_direct_share", not_direct_share},
                     {"traffic", json_list(traffic, each)},
                     {"retries", retries},
                     {"errors", errors},
                     {"pools", json_list(pools, each)},
                     {"user_seconds", user_seconds},
                     {"system_seconds", system_seconds},
                     {"caller_wait_seconds", caller_wait_seconds},
                     {"stream_wait_seconds", stream_wait_seconds},
                     {"served", served},
                     {"unserved", unserved},
                     {"unserved_calls", unserved_calls},
                     {"diagnoses", diagnoses}});
}

std::string Stats::to_prometheus() const {
  Exposition out(*this);
  out.counter("bytes_total", "Bytes delivered or written.", &Traffic::bytes);
  out.counter("storage_bytes_total", "Bytes read or written for those.", &Traffic::storage_bytes);
  out.counter("operations_total", "Reads and writes of storage.", &Traffic::operations);
  out.family("not_direct_bytes_total", "counter", "Bytes that did not go by DMA, by reason.");
  for (const Traffic& each : traffic) {
    for (const auto& [code, count] : each.not_direct) {
      out.sample(labels_of(each) + ',' + label("reason", code), count);
    }
  }
  out.family("not_direct_ratio", "gauge", "The share of all bytes so far that did not go by DMA.");
  out.sample("", not_direct_share);
  out.histogram("storage_latency_seconds", "The time that storage took over a chunk.",
                &Traffic::storage_latency);
  out.histogram("device_latency_seconds", "The time that the device took over a chunk.",
                &Traffic::device_latency);
  out.histogram("queue_depth", "The chunks in flight on a queue as one started.",
                &Traffic::queue_depth);
  out.counter("retries_total", "Operations that were tried again.", "cause", retries);
  out.counter("errors_total", "Transfers that failed.", "kind", errors);
  out.gauge("pool_capacity_bytes", "The size of the slots.", &PoolUse::capacity);
  out.gauge("pool_used_bytes", "The slots in use.", &PoolUse::used);
  out.gauge("pool_peak_bytes", "The most slots that were in use.", &PoolUse::peak);
  out.family("cpu_seconds_total", "counter", "CPU time of Headrace's own threads.");
  out.sample(label("mode", "user"), user_seconds);
  out.sample(label("mode", "system"), system_seconds);
  out.family("wait_seconds_total", "counter", "Time spent waiting for data.");
  out.sample(label("waiter", "caller"), caller_wait_seconds);
  out.sample(label("waiter", "stream"), stream_wait_seconds);
  out.counter("served_bytes_total", "Bytes that the hooks served.", "hook", served);
  out.counter("unserved_bytes_total", "Bytes that the hooks left to the original functions.",
              "reason", unserved);
  out.counter("unserved_calls_total", "Calls that the hooks left to the original functions.",
              "reason", unserved_calls);
  out.family("diagnosis", "gauge", "Present, as 1, while a diagnosis holds.");
  std::set<std::string> codes;
  for (const Reason& diagnosis : diagnoses) codes.insert(diagnosis.code);
  for (const std::string& code : codes) out.sample(label("code", code), 1);
  return out.text();
}

}  // namespace headrace
