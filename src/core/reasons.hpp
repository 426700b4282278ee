// What several stores, devices and jobs say of the way that bytes went.
#pragma once

#include <optional>
#include <string>

#include "headrace/report.hpp"

namespace headrace {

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
