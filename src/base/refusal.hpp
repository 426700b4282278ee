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

/// Its text becomes printable.
inline SharedReason share(const std::optional<Reason>& reason) {
  if (!reason) return nullptr;
  return std::make_shared<const Reason>(
      Reason{reason->code, printable(reason->message), printable(reason->fix)});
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

}  // namespace headrace
