// Helpers for a report's Reasons, the errors that carry one, and the reasons that several layers
// give.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/error.hpp"
#include "headrace/report.hpp"

namespace headrace::inline util {

/// A reason that many transfers report, shared so that a small transfer need not copy it. May be
/// null.
using SharedReason = std::shared_ptr<const Reason>;

/// Makes a SharedReason with printable text. Null if `reason` is unset.
inline SharedReason share(const std::optional<Reason>& reason) {
  if (!reason) return nullptr;
  return std::make_shared<const Reason>(
      Reason{reason->code, printable(reason->message), printable(reason->fix)});
}

/// Appends the reasons whose code the list lacks.
inline void add_new(std::vector<Reason>& list, const std::vector<Reason>& reasons) {
  for (const Reason& reason : reasons) {
    if (std::ranges::count(list, reason.code, &Reason::code) == 0) list.push_back(reason);
  }
}

/// A reason's message, followed by its fix if it has one.
inline std::string message_and_fix(const Reason& reason) {
  return reason.fix.empty() ? reason.message : reason.message + " " + reason.fix;
}

/// A job fails because it cannot have the route that it required.
class RequiredRouteError : public Error {
 public:
  RequiredRouteError(std::string_view message, Reason reason)
      : Error(ErrorKind::route, message), reason_(std::move(reason)) {}
  const Reason& reason() const { return reason_; }

 private:
  Reason reason_;
};

/// A store or a device cannot serve a route after all. The engine retries by another route, unless
/// this one was required.
class RouteUnavailable : public Error {
 public:
  explicit RouteUnavailable(Reason reason)
      : Error(ErrorKind::route, message_and_fix(reason)), reason_(std::move(reason)) {}
  const Reason& reason() const { return reason_; }

 private:
  Reason reason_;
};

/// The route to report for a chunk that took several accesses.
inline Route common_route(std::optional<Route> so_far, Route next) {
  if (so_far == Route::remote || next == Route::remote) return Route::remote;
  return so_far.value_or(next) == next ? next : Route::unconfirmed;
}

inline Reason packed_reason() {
  return {"packed", "Frames of a packed file pass through host memory, where the CPU codes them.",
          ""};
}

/// Why bytes that went through cuFile count as `compat` or `unconfirmed`.
inline Reason no_proof(Route route, const std::string& file) {
  if (route == Route::compat) {
    return {"cufile_fell_back", "cuFile moved " + file + " through host memory, not by DMA.",
            "See what 'gdscheck -p' says of this drive. ext4 must be mounted with data=ordered."};
  }
  return {"no_proof", "cuFile's counters do not show that " + file + " moved by DMA alone.",
          "Use cuFile 1.15 or later, and let no other code in the process call it meanwhile."};
}

}  // namespace headrace::inline util
