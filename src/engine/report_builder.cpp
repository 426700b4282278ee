#include "engine/report_builder.hpp"

#include <algorithm>

namespace headrace::engine {
namespace {

// Adds the reason unless the list has one with its code. Returns the stored code.
std::string_view keep_first(std::vector<SharedReason>& reasons, const Reason& reason,
                            SharedReason shared = nullptr) {
  const auto found = std::ranges::find(reasons, reason.code, &Reason::code);
  if (found != reasons.end()) return (*found)->code;
  return reasons.emplace_back(shared ? std::move(shared) : share(reason))->code;
}

std::vector<Reason> copies_of(const std::vector<SharedReason>& reasons) {
  std::vector<Reason> copies;
  copies.reserve(reasons.size());
  for (const SharedReason& reason : reasons) copies.push_back(*reason);
  return copies;
}

}  // namespace

ReportBuilder::ReportBuilder(Clocks clocks)
    : clocks_(clocks),
      start_(Clock::now()),
      cpu_start_(clocks == Clocks::wall_until_idle ? 0 : process_cpu_seconds()) {}

ReportBuilder::Times ReportBuilder::read_clocks() const {
  return {in_seconds(Clock::now() - start_),
          clocks_ == Clocks::wall_until_idle ? 0 : process_cpu_seconds() - cpu_start_};
}

void ReportBuilder::mark_idle() {
  if (clocks_ == Clocks::until_report) return;
  const std::lock_guard lock(mutex_);
  until_idle_ = read_clocks();
}

void ReportBuilder::count(Route route, std::uint64_t bytes, std::uint64_t storage_bytes) {
  const std::lock_guard lock(mutex_);
  routes_.at(static_cast<std::size_t>(route)) += bytes;
  bytes_ += bytes;
  storage_bytes_ += storage_bytes;
}

void ReportBuilder::decoded(const std::string& place, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  decoded_[place] += bytes;
}

void ReportBuilder::verified(bool is_verified) {
  const std::lock_guard lock(mutex_);
  is_verified_ = is_verified;
}

void ReportBuilder::add_device(DeviceId device, unsigned threads) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::find(devices_, device) != devices_.end()) return;
  threads_ += threads;
  devices_.push_back(device);
}

std::string_view ReportBuilder::not_direct(const Reason& reason) {
  const std::lock_guard lock(mutex_);
  return keep_first(not_direct_, reason);
}

std::string_view ReportBuilder::not_direct(SharedReason reason) {
  const std::lock_guard lock(mutex_);
  const Reason& itself = *reason;
  return keep_first(not_direct_, itself, std::move(reason));
}

void ReportBuilder::fallback(const Reason& reason) {
  const std::lock_guard lock(mutex_);
  keep_first(fallbacks_, reason);
}

void ReportBuilder::page_cache(const Reason& reason) {
  const std::lock_guard lock(mutex_);
  keep_first(page_cache_, reason);
}

std::uint64_t ReportBuilder::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

Report ReportBuilder::report() const {
  const std::lock_guard lock(mutex_);
  const Times times = until_idle_ ? *until_idle_ : read_clocks();
  Report report{.bytes = bytes_,
                .storage_bytes = storage_bytes_,
                .seconds = times.seconds,
                .cpu_seconds = times.cpu_seconds,
                .threads = threads_,
                .verified = is_verified_,
                .not_direct = copies_of(not_direct_),
                .fallbacks = copies_of(fallbacks_),
                .decoded = decoded_,
                .page_cache = copies_of(page_cache_)};
  for (std::size_t route = 0; route < route_count; ++route) {
    if (routes_.at(route) > 0) report.routes.emplace(static_cast<Route>(route), routes_.at(route));
  }
  for (const DeviceId device : devices_) {
    if (!report.device.empty()) report.device += ',';
    report.device += to_string(device);
  }
  return report;
}

}  // namespace headrace::engine
