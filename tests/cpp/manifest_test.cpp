#include "manifest.hpp"

#include "names.hpp"
#include "seal.hpp"
#include "test_model.hpp"

namespace headrace::test {
namespace {

Manifest cut_into(const std::vector<Box>& boxes, DType dtype = DType::f32) {
  Manifest manifest{{{"t", dtype, {4, 6}}}};
  for (const Box& box : boxes) manifest.files.push_back({"file", "0", {{0, box}}});
  return manifest;
}

std::string resealed(std::string text, std::string_view from, std::string_view to) {
  text.replace(text.find(from), from.size(), to).replace(1, blank_seal.size(), blank_seal);
  seal(text);
  return text;
}

TEST(Manifest, PiecesMustHoldEveryElementOnce) {
  const auto refuses = [](const Manifest& manifest, std::string_view text) {
    return fails([&] { manifest_text(manifest, "m"); }, ErrorKind::format, text);
  };
  const Box top{{0, 0}, {2, 6}};
  const Box left{{2, 0}, {2, 3}};
  EXPECT_EQ(
      parse_manifest(manifest_text(cut_into({top, left, {{2, 3}, {2, 3}}}), "m"), "m").files.size(),
      3U);
  EXPECT_TRUE(refuses(cut_into({top, left}), "no piece holds"));
  EXPECT_TRUE(refuses(cut_into({}), "no piece holds"));
  EXPECT_TRUE(refuses(cut_into({top, left, {{2, 2}, {2, 3}}}), "overlap"));
  EXPECT_TRUE(refuses(cut_into({top, {{3, 0}, {2, 6}}}), "outside"));
  EXPECT_TRUE(refuses(cut_into({top, {{2}, {12}}}), "outside"));
  EXPECT_TRUE(refuses(cut_into({top, left, {{2, 3}, {2, 3}}}, DType::f4), "splits a byte"));
}

TEST(Manifest, AnyFlippedBitBreaksItsSeal) {
  std::string text = manifest_text(cut_into({{{0, 0}, {4, 6}}}), "m");
  for (std::size_t bit = 0; bit < 8 * text.size(); ++bit) {
    const auto mask = static_cast<std::byte>(1U << bit % 8);
    std::as_writable_bytes(std::span(text))[bit / 8] ^= mask;
    EXPECT_TRUE(
        fails([&] { parse_manifest(text, "m"); }, ErrorKind::checksum, "m: does not match"));
    std::as_writable_bytes(std::span(text))[bit / 8] ^= mask;
  }
}

TEST(Manifest, ASealDoesNotExcuseItsContent) {
  const std::string text = manifest_text(cut_into({{{0, 0}, {4, 6}}}), "m");
  for (const auto& [from, to, cause] : std::vector<std::array<std::string_view, 3>>{
           {"\"version\":1", "\"version\":2", "upgrade"},
           {"\"file\"", "\"../file\"", "not in its folder"},
           {"\"tensor\":0", "\"tensor\":1", "has no tensor"},
           {"[4,6]", "[4,-6]", "unsigned"},
           {"[4,6]", "[4294967296,4294967296]", "overflows"},
           {"\"files\"", "\"other\"", "not a valid manifest"},
           {"F32", "F33", "dtype"}}) {
    const std::string changed = resealed(text, from, to);
    EXPECT_TRUE(fails([&] { parse_manifest(changed, "m"); }, ErrorKind::format, cause));
  }
}

TEST(Names, OnlyHeadracesOwnAreSwept) {
  const std::string generation = unique_token();
  EXPECT_EQ(model_shards.generation_of(model_shards.name(generation, 3, 123456)), generation);
  for (const char* name : {"model.safetensors", "model-00001-of-00002.safetensors",
                           "model-finetunedv12-00001-of-00002.safetensors",
                           "model-0123456789ab-00001-of-00002.safetensors.bak",
                           "state-0123456789ab-00001-of-00002.safetensors"}) {
    EXPECT_FALSE(model_shards.generation_of(name)) << name;
  }
  EXPECT_EQ(step_of(step_name(12345678901)), 12345678901U);
  EXPECT_FALSE(step_of("step-7") || step_of("step-000000007.old"));
}

}  // namespace
}  // namespace headrace::test
