#include "tally.hpp"

#include <algorithm>

#include "headrace/error.hpp"

namespace headrace {
namespace {

// Adds the reason unless one has its code, and gives the code.
std::string_view keep_first(std::vector<SharedReason>& reasons, const Reason& reason,
                            SharedReason shared = nullptr) {
  const auto found = std::ranges::find(reasons, reason.code, &Reason::code);
  if (found != reasons.end()) return (*found)->code;
  return reasons.emplace_back(shared ? std::move(shared) : share(reason))->code;
}

std::vector<Reason> to_print(const std::vector<SharedReason>& reasons) {
  std::vector<Reason> copies;
  copies.reserve(reasons.size());
  for (const SharedReason& reason : reasons) {
    copies.push_back({reason->code, printable(reason->message), printable(reason->fix)});
  }
  return copies;
}

}  // namespace

Tally::Tally(Clocks clocks)
    : clocks_(clocks),
      start_(Clock::now()),
      cpu_start_(clocks == Clocks::wall_until_idle ? 0 : process_cpu_seconds()) {}

void Tally::read_clocks(Report& report) const {
  report.seconds = in_seconds(Clock::now() - start_);
  if (clocks_ != Clocks::wall_until_idle) report.cpu_seconds = process_cpu_seconds() - cpu_start_;
}

void Tally::fell_idle() {
  const std::lock_guard lock(mutex_);
  if (clocks_ != Clocks::until_report) read_clocks(report_);
}

void Tally::count(Route route, std::uint64_t bytes, std::uint64_t storage_bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes > 0) report_.routes[route] += bytes;
  report_.bytes += bytes;
  report_.storage_bytes += storage_bytes;
}

void Tally::decoded(const std::string& place, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  report_.decoded[place] += bytes;
}

void Tally::verified(bool is_verified) {
  const std::lock_guard lock(mutex_);
  report_.verified = is_verified;
}

void Tally::used(DeviceId device, unsigned threads) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::find(devices_, device) != devices_.end()) return;
  report_.threads += threads;
  devices_.push_back(device);
}

std::string_view Tally::not_direct(const Reason& reason) {
  const std::lock_guard lock(mutex_);
  return keep_first(not_direct_, reason);
}

std::string_view Tally::not_direct(SharedReason reason) {
  const std::lock_guard lock(mutex_);
  const Reason& itself = *reason;
  return keep_first(not_direct_, itself, std::move(reason));
}

void Tally::fallback(const Reason& reason) {
  const std::lock_guard lock(mutex_);
  keep_first(fallbacks_, reason);
}

std::uint64_t Tally::bytes() const {
  const std::lock_guard lock(mutex_);
  return report_.bytes;
}

Report Tally::report() const {
  const std::lock_guard lock(mutex_);
  Report report = report_;
  for (const DeviceId device : devices_) {
    if (!report.device.empty()) report.device += ',';
    report.device += to_string(device);
  }
  report.not_direct = to_print(not_direct_);
  report.fallbacks = to_print(fallbacks_);
  if (clocks_ == Clocks::until_report || report.seconds == 0) read_clocks(report);
  return report;
}

}  // namespace headrace
