#include "storage/s3/bucket_headers.hpp"

#include <openssl/evp.h>

#include <array>

#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::storage::s3 {
namespace {

// The MD5 of an AES-256 key. Both are in base64.
std::string digest_of_key(const std::string& text) {
  constexpr int key_size = 32;
  constexpr int text_size = 44;
  constexpr int digest_size = 16;
  std::array<unsigned char, key_size + 1> key{};  // the padding decodes to one more byte
  if (text.size() != text_size || text.find('=') != text_size - 1 ||
      EVP_DecodeBlock(key.data(), reinterpret_cast<const unsigned char*>(text.data()), text_size) !=
          key_size + 1) {
    fail(ErrorKind::argument,
         "option s3_customer_key must be 32 bytes in base64, as 'openssl rand -base64 32' prints");
  }
  std::array<unsigned char, digest_size> digest{};
  if (EVP_Digest(key.data(), key_size, digest.data(), nullptr, EVP_md5(), nullptr) != 1)
    fail(ErrorKind::argument, "option s3_customer_key needs MD5, which this OpenSSL refuses");
  std::array<unsigned char, text_size> encoded{};
  const int size = EVP_EncodeBlock(encoded.data(), digest.data(), digest_size);
  return {encoded.begin(), encoded.begin() + size};
}

}  // namespace

BucketHeaders::BucketHeaders(const node::Settings& settings) {
  const std::string prefix = "x-amz-server-side-encryption";
  if (settings.s3_requester_pays) always.emplace_back("x-amz-request-payer: requester");

  const std::string key_id(trim(settings.s3_kms_key_id));
  std::string method(trim(settings.s3_encryption));
  if (method.empty() && !key_id.empty()) method = "aws:kms";
  if (!method.empty()) {
    constexpr std::array<std::string_view, 3> methods{"AES256", "aws:kms", "aws:kms:dsse"};
    parse_name(method, methods, "s3_encryption", "AES256, aws:kms or aws:kms:dsse");
    on_new_object.push_back(prefix + ": " + method);
  }
  if (!key_id.empty()) {
    if (method == "AES256")
      fail(ErrorKind::argument, "option s3_kms_key_id needs s3_encryption to be aws:kms");
    if (printable(key_id) != key_id)
      fail(ErrorKind::argument, "option s3_kms_key_id holds a control character");
    on_new_object.push_back(prefix + "-aws-kms-key-id: " + key_id);
  }

  secret = trim(settings.s3_customer_key);
  if (secret.empty()) return;
  if (!method.empty()) {
    fail(ErrorKind::argument,
         "option s3_customer_key cannot be combined with s3_encryption or s3_kms_key_id");
  }
  customer_key = {prefix + "-customer-algorithm: AES256", prefix + "-customer-key: " + secret,
                  prefix + "-customer-key-md5: " + digest_of_key(secret)};
}

}  // namespace headrace::storage::s3
