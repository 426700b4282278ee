#include "dataset/shard_names.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "util/error.hpp"
#include "util/glob.hpp"
#include "util/text.hpp"

namespace headrace::dataset {
namespace {

constexpr std::string_view digits = "0123456789";
constexpr std::size_t npos = std::string_view::npos;

// The longest runs of the given characters, as views into the text.
std::vector<std::string_view> runs_of(std::string_view characters, std::string_view text) {
  std::vector<std::string_view> runs;
  for (std::size_t at = text.find_first_of(characters); at != npos;) {
    runs.push_back(text.substr(at, text.find_first_not_of(characters, at) - at));
    at = text.find_first_of(characters, at + runs.back().size());
  }
  return runs;
}

// A bit set of the split names in `name`. Bit 0 is training data; each other bit is one word for
// held-out data.
unsigned split_words_in(std::string_view name) {
  constexpr std::array<std::string_view, 9> held_out{
      "val", "valid", "validation", "dev", "eval", "test", "testing", "holdout", "heldout"};
  std::string spaced;  // a capital letter after a small one begins a word
  for (const char letter : name) {
    if (letter >= 'A' && letter <= 'Z' && !spaced.empty() && spaced.back() >= 'a') spaced += ' ';
    spaced += letter;
  }
  const std::string lower = lower_case(spaced);
  unsigned words = 0;
  for (const std::string_view word : runs_of("abcdefghijklmnopqrstuvwxyz", lower)) {
    if (word == "train" || word == "training" || word == "pretrain") words |= 1U;
    if (const auto* found = std::ranges::find(held_out, word); found != held_out.end())
      words |= 2U << static_cast<unsigned>(found - held_out.begin());
  }
  return words;
}

// Numbered names: they are equal up to one number, and have the same letters between it and the
// extension.
struct Series {
  std::string_view before;
  std::string_view after;  // taken from one of the names
  std::size_t width = 0;   // 0 unless the numbers have leading zeros
  std::set<std::uint64_t> numbers;

  std::string name_of(std::uint64_t number) const {
    return fmt::format("{}{:0{}}{}", before, number, std::max<std::size_t>(width, 1), after);
  }

  // The total in a name such as "data-00001-of-00004".
  std::optional<std::uint64_t> total() const {
    if (!matches_glob("[-_]of[-_][0-9]*", after)) return std::nullopt;
    return parse_number<std::uint64_t>(runs_of(digits, after)[0]);
  }

  // Whether the numbers count shards, rather than being dates, offsets, sizes or identifiers.
  bool counts_up() const {
    constexpr std::uint64_t first_year = 1900;
    if (matches_glob("*[12][09][0-9][0-9][-_/]", before) ||
        matches_glob("*[12][09][0-9][0-9][-_/][01][0-9][-_/]", before)) {
      return false;
    }
    const std::uint64_t lowest = *numbers.begin();
    const std::uint64_t highest = *numbers.rbegin();
    const bool is_dense = highest - lowest < 2 * numbers.size() - 1;
    const bool begins_to_count = lowest <= 1 && numbers.contains(lowest + 1);
    return begins_to_count || (is_dense && (width > 0 || highest < first_year));
  }
};

std::map<std::string, Series> find_series(std::span<const std::string> names) {
  std::map<std::string, Series> all;
  for (const std::string_view name : names) {
    for (const std::string_view run : runs_of(digits, name)) {
      const auto number = parse_number<std::uint32_t>(run);
      if (!number) continue;
      const auto at = static_cast<std::size_t>(run.data() - name.data());
      const Series first{name.substr(0, at), name.substr(at + run.size())};
      std::string key = std::string(first.before) + '\0';
      std::ranges::copy_if(first.after.substr(0, first.after.find('.')), std::back_inserter(key),
                           [](char c) { return digits.find(c) == npos; });
      Series& series = all.try_emplace(key, first).first->second;
      series.numbers.insert(*number);
      if (run.size() > 1 && run.starts_with('0')) series.width = run.size();
    }
  }
  return all;
}

std::optional<std::string> first_missing(
    const Series& series, const std::function<bool(const std::string&)>& is_selected) {
  constexpr std::uint64_t max_tried = 100;  // names tried in one gap, which a glob may make wide
  const auto total = series.total();
  if (!total && !series.counts_up()) return std::nullopt;
  std::set<std::uint64_t> bounds = series.numbers;
  std::uint64_t expected = *bounds.begin();
  if (total) {
    // Some tools count from 0 and others from 1. Where the names do not tell, one end is missing.
    const bool counts_from_zero = expected == 0 || !is_selected(series.name_of(0));
    bounds.insert(*total + (counts_from_zero ? 0 : 1));
    expected = std::min<std::uint64_t>(expected, 1);
  }
  for (const std::uint64_t bound : bounds) {
    for (std::uint64_t number = expected; number < std::min(bound, expected + max_tried);
         ++number) {
      if (is_selected(series.name_of(number))) return series.name_of(number);
    }
    expected = bound + 1;
  }
  return std::nullopt;
}

}  // namespace

void check_one_split(std::string_view location, std::span<const std::string> names) {
  // A word that every name has, as in "train_test_split", does not identify a split.
  unsigned common = ~0U;
  for (const std::string& name : names) common &= split_words_in(name);
  const auto own_words = [&](const std::string& name) { return split_words_in(name) & ~common; };
  const auto is_training = [](unsigned words) { return (words & 1U) != 0; };
  // Beside a file of validation data, a file that names no split is training data too.
  constexpr unsigned validation_words = 0b1110;
  const bool has_validation = std::ranges::any_of(
      names, [](unsigned words) { return (words & validation_words) != 0; }, own_words);
  const auto training = std::ranges::find_if(
      names, [&](unsigned words) { return is_training(words) || (has_validation && words == 0); },
      own_words);
  const auto held_out = std::ranges::find_if(
      names, [&](unsigned words) { return words != 0 && !is_training(words); }, own_words);
  if (training == names.end() || held_out == names.end()) return;
  fail(ErrorKind::format,
       "{}: mixes training data, {}, with held-out data, {}; name one split with a glob such as "
       "'*train*', or give a list of files to read both",
       location, quote(*training), quote(*held_out));
}

void check_no_gaps(std::string_view location, std::span<const std::string> names,
                   const std::function<bool(const std::string&)>& is_selected) {
  for (const auto& [key, series] : find_series(names)) {
    const auto missing = first_missing(series, is_selected);
    if (!missing) continue;
    throw Error(ErrorKind::not_found,
                fmt::format("{}: the numbered shard {} is missing; download it, or give a list of "
                            "the files if the gap is meant",
                            location, quote(*missing)),
                ENOENT);
  }
}

}  // namespace headrace::dataset
