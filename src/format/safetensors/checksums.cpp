#include "format/safetensors/checksums.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "format/digest.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::format::safetensors {
namespace {

constexpr const char* digest_key = "headrace.digest";
constexpr const char* version_key = "headrace.version";
constexpr const char* block_size_key = "headrace.block_size";
constexpr const char* sums_key = "headrace.crc32c";

constexpr std::uint64_t min_block_size = 64 * KiB;
constexpr std::uint64_t max_block_size = MiB;
constexpr std::size_t sum_digits = 8;

}  // namespace

std::uint64_t block_size_for(std::uint64_t bytes) {
  constexpr std::uint64_t enough_blocks = 1U << 15U;
  return std::clamp(std::bit_ceil(bytes / enough_blocks), min_block_size, max_block_size);
}

std::map<std::string, std::string> take_own_entries(std::map<std::string, std::string>& metadata) {
  std::map<std::string, std::string> own;
  for (const char* key : {digest_key, version_key, block_size_key, sums_key}) {
    own.insert(metadata.extract(key));
  }
  return own;
}

std::string header_start(const Checksums& checksums) {
  std::string text(length_prefix_size, '\0');
  text += fmt::format(R"({{"__metadata__":{{{},"{}":"{}","{}":"{}","{}":")", blank_digest,
                      version_key, format_version, block_size_key, checksums.block_size, sums_key);
  for (const std::uint32_t sum : checksums.sums) text += fmt::format("{:08x}", sum);
  return text + '"';
}

bool has_own_key_layout(std::string_view start) {
  const auto offset_of = [](std::string_view text, const char* key) {
    return text.find(fmt::format(R"("{}":")", key));
  };
  const std::array keys{digest_key, version_key, block_size_key, sums_key};
  std::array<std::size_t, keys.size()> found{};
  std::ranges::transform(keys, found.begin(), [&](auto key) { return offset_of(start, key); });
  if (std::ranges::count(found, std::string_view::npos) == std::ssize(found)) return false;
  // The offset of the last key depends on the number of digits in the block size.
  for (std::uint64_t size = min_block_size; size <= max_block_size; size *= 2) {
    const std::string own = header_start({.block_size = size});
    const auto fits = [&](const char* key, std::size_t offset) {
      return offset == std::string_view::npos || offset == offset_of(own, key);
    };
    if (std::ranges::equal(keys, found, fits)) return true;
  }
  return false;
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
  expect(std::has_single_bit(size) && size >= min_block_size && size <= max_block_size);
  std::uint64_t blocks = 0;
  for (const StoredTensor& tensor : tensors)
    blocks += checksums.blocks_in(tensor.end - tensor.begin);
  const std::string_view text = entries[sums_key];
  expect(text.size() == blocks * sum_digits);
  checksums.sums.resize(blocks);
  for (std::size_t i = 0; i < blocks; ++i) {
    const auto sum = parse_number<std::uint32_t>(text.substr(i * sum_digits, sum_digits), 16);
    expect(sum.has_value());
    checksums.sums[i] = sum.value_or(0);
  }
  return checksums;
}

}  // namespace headrace::format::safetensors
