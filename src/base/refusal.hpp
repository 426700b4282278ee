#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/error.hpp"
#include "headrace/report.hpp"

namespace headrace {

/// A reason that every transfer gives, so that a small one cannot afford to copy it. Null is none.
using SharedReason = std::shared_ptr<const Reason>;

inline SharedReason share(std::optional<Reason> reason) {
  return reason ? std::make_shared<const Reason>(std::move(*reason)) : nullptr;
}

/// Adds those whose code the list lacks.
inline void add_new(std::vector<Reason>& list, const std::vector<Reason>& reasons) {
  for (const Reason& reason : reasons) {
    if (std::ranges::count(list, reason.code, &Reason::code) == 0) list.push_back(reason);
  }
}

/// A store or device cannot serve a route after all. The engine may take another.
class Refusal : public Error {
 public:
  explicit Refusal(Reason reason)
      : Error(ErrorKind::route, reason.message + (reason.fix.empty() ? "" : " " + reason.fix)),
        reason_(std::move(reason)) {}
  const Reason& reason() const { return reason_; }

 private:
  Reason reason_;
};

/// The route of bytes that went in several calls.
inline Route common_route(std::optional<Route> so_far, Route next) {
  if (so_far == Route::remote || next == Route::remote) return Route::remote;
  return so_far.value_or(next) == next ? next : Route::unconfirmed;
}

inline Reason packed_reason() {
  return {"packed", "The frames of a packed file are checked or coded by the CPU, in host memory.",
          ""};
}

inline Reason rejected_frames(const std::string& cause) {
  return {"gpu_decode_failed", cause + " for a batch of frames, so the CPU decodes those.", ""};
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

}  // namespace headrace
