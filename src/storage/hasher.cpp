#include "storage/hasher.hpp"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <array>
#include <span>

#include "util/error.hpp"

namespace headrace::storage {
namespace {

void check_hashed(bool has_succeeded) {
  if (!has_succeeded) fail(ErrorKind::storage, "OpenSSL cannot compute a hash");
}

}  // namespace

Hasher::Hasher(const char* algorithm) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  check_hashed(context_ &&
               EVP_DigestInit_ex(context_.get(), EVP_get_digestbyname(algorithm), nullptr) == 1);
}

Hasher& Hasher::add(std::string_view bytes) {
  check_hashed(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
  return *this;
}

std::string Hasher::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> hash{};
  unsigned size = 0;
  check_hashed(EVP_DigestFinal_ex(context_.get(), hash.data(), &size) == 1);
  return fmt::format("{:02x}", fmt::join(std::span(hash).first(size), ""));
}

}  // namespace headrace::storage
