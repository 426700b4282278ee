#include "storage/scheme.hpp"

#include "storage/http/http_store.hpp"
#include "storage/hub/hub.hpp"
#include "storage/s3/s3.hpp"

namespace headrace::storage {
namespace {

std::vector<const Scheme*>& scheme_table() {
  // Never destroyed, since a save may still be running while the process exits.
  static auto* const table = new std::vector<const Scheme*>{
      &http::http_scheme,
      &http::https_scheme,
      &s3::s3_scheme,
      &hub::hub_scheme,
  };
  return *table;
}

}  // namespace

const std::vector<const Scheme*>& schemes() { return scheme_table(); }

void register_scheme(const Scheme& scheme) { scheme_table().push_back(&scheme); }

}  // namespace headrace::storage
