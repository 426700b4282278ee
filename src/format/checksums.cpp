#include "checksums.hpp"

#include <algorithm>
#include <bit>

#include "arithmetic.hpp"
#include "fail.hpp"
#include "seal.hpp"
#include "text.hpp"

namespace headrace {
namespace {

constexpr const char* digest_key = "headrace.digest";
constexpr const char* version_key = "headrace.version";
constexpr const char* block_size_key = "headrace.block_size";
constexpr const char* sums_key = "headrace.crc32c";

constexpr std::uint64_t least_block = 64 * KiB;
constexpr std::uint64_t largest_block = MiB;
constexpr std::size_t digits = 8;

}  // namespace

std::uint64_t block_size_for(std::uint64_t bytes) {
  constexpr std::uint64_t enough_blocks = 1U << 15U;
  return std::clamp(std::bit_ceil(bytes / enough_blocks), least_block, largest_block);
}

std::map<std::string, std::string> take_own_entries(std::map<std::string, std::string>& metadata) {
  std::map<std::string, std::string> own;
  for (const char* key : {digest_key, version_key, block_size_key, sums_key}) {
    own.insert(metadata.extract(key));
  }
  return own;
}

std::string own_entries_json(const Checksums& checksums) {
  std::string text = fmt::format(R"({},"{}":"{}","{}":"{}","{}":")", blank_seal, version_key,
                                 format_version, block_size_key, checksums.block_size, sums_key);
  for (const std::uint32_t sum : checksums.sums) text += fmt::format("{:08x}", sum);
  return text + '"';
}

Checksums parse_checksums(std::map<std::string, std::string> entries,
                          std::span<const StoredTensor> tensors, std::string_view file) {
  check_version(parse_number<std::uint64_t>(entries[version_key]).value_or(0), file);
  const auto expect = [&](bool holds) {
    if (!holds) fail(ErrorKind::format, "{}: its checksums do not fit its tensors", file);
  };
  Checksums checksums;
  std::uint64_t& size = checksums.block_size;
  size = parse_number<std::uint64_t>(entries[block_size_key]).value_or(0);
  expect(std::has_single_bit(size) && size >= least_block && size <= largest_block);
  std::uint64_t blocks = 0;
  for (const StoredTensor& tensor : tensors)
    blocks += checksums.blocks_in(tensor.end - tensor.begin);
  const std::string_view text = entries[sums_key];
  expect(text.size() == blocks * digits);
  checksums.sums.resize(blocks);
  for (std::size_t i = 0; i < blocks; ++i) {
    const auto sum = parse_number<std::uint32_t>(text.substr(i * digits, digits), 16);
    expect(sum.has_value());
    checksums.sums[i] = sum.value_or(0);
  }
  return checksums;
}

}  // namespace headrace
