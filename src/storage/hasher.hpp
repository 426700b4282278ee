#pragma once

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace headrace::storage {

/// Computes one of the hashes by which servers name content. Throws if OpenSSL refuses the
/// algorithm, as it refuses MD5 in FIPS mode.
class Hasher {
 public:
  /// `algorithm` is OpenSSL's name, such as "SHA256".
  explicit Hasher(const char* algorithm);

  Hasher& add(std::string_view bytes);
  /// The hash in lower-case hexadecimal digits. The hasher cannot be used afterwards.
  std::string finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

inline std::string sha256_of(std::string_view bytes) {
  return Hasher("SHA256").add(bytes).finish();
}

}  // namespace headrace::storage
