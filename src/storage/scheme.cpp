#include "storage/scheme.hpp"

#include "storage/http/http_store.hpp"
#include "storage/hub/hub.hpp"
#include "storage/s3/s3.hpp"
#include "util/fork.hpp"

namespace headrace::storage {
namespace {

std::vector<const Scheme*>& scheme_table() {
  return made_once([] {
    return std::vector<const Scheme*>{
        &http::http_scheme,
        &http::https_scheme,
        &s3::s3_scheme,
        &hub::hub_scheme,
    };
  });
}

}  // namespace

const std::vector<const Scheme*>& schemes() { return scheme_table(); }

void register_scheme(const Scheme& scheme) { scheme_table().push_back(&scheme); }

}  // namespace headrace::storage
