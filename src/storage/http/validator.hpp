// A validator is what HTTP offers to tell the versions of an object apart: its ETag, its date
// and its digest.
#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <string>

#include "storage/http/message.hpp"

namespace headrace::storage::http {

/// Parses a date such as "Fri, 25 Dec 2026 20:51:32 GMT".
std::optional<std::time_t> parse_http_date(const std::string& text);

struct Validator {
  /// How much an unchanged validator says about the bytes.
  enum class Strength : std::uint8_t {
    none,       ///< Nothing: there is none, or its date does not follow changes.
    date,       ///< The date is the same. There is no ETag, or only a weak one.
    dated_tag,  ///< A strong ETag is the same, but it may be made of date and size, as nginx's is.
    tag,        ///< A digest or another strong ETag is the same, so the bytes are too.
  };

  Validator() = default;
  /// From a successful reply for an object of `size` bytes.
  Validator(const Reply& reply, std::uint64_t size);

  bool has_strong_tag() const { return strength >= Strength::dated_tag; }
  /// Whether `reply` carries the same validator.
  bool matches(const Reply& reply) const;

  std::string tag;
  std::string modified;
  std::string digest;  ///< The header Repr-Digest. It is kept only if the ETag does not suffice.
  Strength strength = Strength::none;
  /// The validator rests on a date whose second has not ended, so the next change may keep it.
  bool is_recent = false;
};

}  // namespace headrace::storage::http
