#include "headrace/stats.hpp"
#include "json_output.hpp"

namespace headrace {
namespace {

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
                     {"diagnoses", diagnoses}});
}

}  // namespace headrace
