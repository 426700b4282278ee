#include "tally.hpp"

#include <algorithm>
#include <ctime>

#include "headrace/error.hpp"

namespace headrace {
namespace {

double process_cpu_seconds() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

void add_once(std::vector<Reason>& reasons, const Reason& reason) {
  if (std::ranges::find(reasons, reason.code, &Reason::code) != reasons.end()) return;
  reasons.push_back({reason.code, printable(reason.message), printable(reason.fix)});
}

}  // namespace

Tally::Tally(Clocks clocks)
    : clocks_(clocks),
      start_(std::chrono::steady_clock::now()),
      cpu_start_(clocks == Clocks::wall_until_idle ? 0 : process_cpu_seconds()) {}

void Tally::read_clocks(Report& report) const {
  report.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  if (clocks_ != Clocks::wall_until_idle) report.cpu_seconds = process_cpu_seconds() - cpu_start_;
}

void Tally::fell_idle() {
  const std::lock_guard lock(mutex_);
  if (clocks_ != Clocks::until_report) read_clocks(report_);
}

void Tally::count(Route route, std::uint64_t bytes, std::uint64_t storage_bytes) {
  const std::lock_guard lock(mutex_);
  report_.routes[route] += bytes;
  report_.bytes += bytes;
  report_.storage_bytes += storage_bytes;
}

void Tally::used(const std::string& device, unsigned threads) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::find(devices_, device) != devices_.end()) return;
  report_.device += (devices_.empty() ? "" : ",") + device;
  report_.threads += threads;
  devices_.push_back(device);
}

void Tally::not_direct(const Reason& reason) {
  const std::lock_guard lock(mutex_);
  add_once(report_.not_direct, reason);
}

void Tally::fallback(const Reason& reason) {
  const std::lock_guard lock(mutex_);
  add_once(report_.fallbacks, reason);
}

std::uint64_t Tally::bytes() const {
  const std::lock_guard lock(mutex_);
  return report_.bytes;
}

Report Tally::report() const {
  const std::lock_guard lock(mutex_);
  Report report = report_;
  if (clocks_ == Clocks::until_report || report.seconds == 0) read_clocks(report);
  return report;
}

}  // namespace headrace
