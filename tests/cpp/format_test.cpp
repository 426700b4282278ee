// Damaged headers under the sanitizers. tests/python compares verdicts with safetensors'.
#include "format/safetensors/safetensors.hpp"
#include "format/shard_index.hpp"
#include "format/sniff.hpp"
#include "test_model.hpp"

namespace headrace::test {
namespace {

format::safetensors::Header parse(const Bytes& file) {
  const std::uint64_t size = format::safetensors::header_size(
      std::string_view(file).substr(0, format::sniff_size), file.size(), "file");
  return format::safetensors::parse_header(std::string_view(file).substr(8, size),
                                           file.size() - 8 - size, "file");
}

Bytes damaged(Random& random, Bytes text) {
  const std::array<std::string, 12> scraps{
      "{", "}", "[", "]", ",", "\"", "null", "-", "9", "18446744073709551615", "\\", "\xff"};
  for (auto edits = pick(random, 1, 3); edits > 0; --edits) {
    text.replace(random() % text.size(), pick(random, 0, 3), scraps.at(random() % scraps.size()));
  }
  return text;
}

TEST(Header, WhateverSurvivesDamageTilesItsData) {
  const std::string header =
      R"({"__metadata__":{"k":"v"},"a":{"dtype":"F16","shape":[2,3],"data_offsets":[0,12]},)"
      R"("b":{"dtype":"U8","shape":[],"data_offsets":[12,13],"x":[{}]}})";
  Random random(2);
  int accepted = 0;
  for (int round = 0; round < 20'000; ++round) {
    try {
      std::uint64_t end = 0;
      for (const format::safetensors::StoredTensor& tensor :
           parse(with_length(damaged(random, header)) + Bytes(13, 'x')).tensors) {
        ASSERT_EQ(tensor.begin, end);
        end += tensor.info.bytes();
      }
      ASSERT_EQ(end, 13U);
      ++accepted;
    } catch (const Error& error) {
      ASSERT_EQ(error.kind(), ErrorKind::format);
    }
  }
  EXPECT_GT(accepted, 0);
}

TEST(Header, EveryTruncationIsNamed) {
  const Bytes whole = serialise(even_model(2, 10));
  for (std::size_t size = 1; size < whole.size(); ++size) {
    EXPECT_TRUE(fails([&] { parse(whole.substr(0, size)); }, ErrorKind::format, "missing")) << size;
  }
}

TEST(Header, DeepNestingIsRefusedWithoutRecursion) {
  const std::string deep = R"({"a":{"x":)" + std::string(1'000'000, '[');
  EXPECT_TRUE(fails([&] { parse(with_length(deep)); }, ErrorKind::format, "nests deeper"));
  EXPECT_TRUE(
      fails([&] { format::parse_index(deep, "index"); }, ErrorKind::format, "nests deeper"));
}

TEST(Index, ShardsStayInsideItsFolder) {
  const auto naming = [](const std::string& shard) {
    return format::parse_index(R"({"weight_map":{"a":")" + shard + "\"}}", "index");
  };
  EXPECT_TRUE(naming("./sub/../a..b").contains("a..b"));
  for (const char* shard : {"../x", "/etc/x", "sub/../../x", ".."}) {
    EXPECT_TRUE(fails([&] { naming(shard); }, ErrorKind::format, "outside")) << shard;
  }
}

TEST(Printable, SpellsOutWhatWouldSteerATerminal) {
  EXPECT_EQ(printable("a\x1b[2J\n\xc2\x9b\xff\xc3\xa9"), "a\\u001b[2J\\u000a\\u009b\\xff\xc3\xa9");
}

}  // namespace
}  // namespace headrace::test
