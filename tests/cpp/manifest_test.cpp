#include "format/manifest.hpp"

#include "format/digest.hpp"
#include "format/names.hpp"
#include "test_model.hpp"

namespace headrace::test {
namespace {

format::Manifest cut_into(const std::vector<format::Box>& boxes, DType dtype = DType::f32) {
  format::Manifest manifest{{{"t", dtype, {4, 6}}}};
  for (const format::Box& box : boxes) manifest.files.push_back({"file", "0", {{0, box}}});
  return manifest;
}

std::string with_new_digest(std::string text, std::string_view from, std::string_view to) {
  text.replace(text.find(from), from.size(), to)
      .replace(1, format::blank_digest.size(), format::blank_digest);
  format::write_digest(text);
  return text;
}

TEST(Manifest, TilesMustHoldEveryElementOnce) {
  const auto refuses = [](const format::Manifest& manifest, std::string_view text) {
    return fails([&] { format::manifest_text(manifest, "m"); }, ErrorKind::format, text);
  };
  const format::Box top{{0, 0}, {2, 6}};
  const format::Box left{{2, 0}, {2, 3}};
  EXPECT_EQ(format::parse_manifest(
                format::manifest_text(cut_into({top, left, {{2, 3}, {2, 3}}}), "m"), "m")
                .files.size(),
            3U);
  EXPECT_TRUE(refuses(cut_into({top, left}), "no piece holds"));
  EXPECT_TRUE(refuses(cut_into({}), "no piece holds"));
  EXPECT_TRUE(refuses(cut_into({top, left, {{2, 2}, {2, 3}}}), "overlap"));
  EXPECT_TRUE(refuses(cut_into({top, {{3, 0}, {2, 6}}}), "outside"));
  EXPECT_TRUE(refuses(cut_into({top, {{2}, {12}}}), "outside"));
  EXPECT_TRUE(refuses(cut_into({top, left, {{2, 3}, {2, 3}}}, DType::f4), "splits a byte"));
}

TEST(Manifest, AnyFlippedBitBreaksItsDigest) {
  std::string text = format::manifest_text(cut_into({{{0, 0}, {4, 6}}}), "m");
  for (std::size_t bit = 0; bit < 8 * text.size(); ++bit) {
    const auto mask = static_cast<std::byte>(1U << bit % 8);
    std::as_writable_bytes(std::span(text))[bit / 8] ^= mask;
    EXPECT_TRUE(fails([&] { format::parse_manifest(text, "m"); }, ErrorKind::checksum,
                      "m: does not match"));
    std::as_writable_bytes(std::span(text))[bit / 8] ^= mask;
  }
}

TEST(Manifest, AValidDigestDoesNotExcuseItsContent) {
  const std::string text = format::manifest_text(cut_into({{{0, 0}, {4, 6}}}), "m");
  for (const auto& [from, to, cause] : std::vector<std::array<std::string_view, 3>>{
           {"\"version\":1", "\"version\":2", "upgrade"},
           {"\"file\"", "\"../file\"", "not in its folder"},
           {"\"tensor\":0", "\"tensor\":1", "has no tensor"},
           {"[4,6]", "[4,-6]", "unsigned"},
           {"[4,6]", "[4294967296,4294967296]", "overflows"},
           {"\"files\"", "\"other\"", "not a valid manifest"},
           {"F32", "F33", "dtype"}}) {
    const std::string changed = with_new_digest(text, from, to);
    EXPECT_TRUE(fails([&] { format::parse_manifest(changed, "m"); }, ErrorKind::format, cause));
  }
}

TEST(Names, OnlyHeadracesOwnAreSwept) {
  const std::string generation = format::unique_token();
  EXPECT_EQ(format::model_shards.generation_of(format::model_shards.name(generation, 3, 123456)),
            generation);
  for (const char* name : {"model.safetensors", "model-00001-of-00002.safetensors",
                           "model-finetunedv12-00001-of-00002.safetensors",
                           "model-0123456789ab-00001-of-00002.safetensors.bak",
                           "state-0123456789ab-00001-of-00002.safetensors"}) {
    EXPECT_FALSE(format::model_shards.generation_of(name)) << name;
  }
  EXPECT_EQ(format::step_of(format::step_name(12345678901)), 12345678901U);
  EXPECT_FALSE(format::step_of("step-7") || format::step_of("step-000000007.old"));
}

}  // namespace
}  // namespace headrace::test
