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
constexpr std::string_view word_characters =
    "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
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
  // MNIST calls its test data "t10k".
  if (std::ranges::count(runs_of(word_characters, lower), "t10k") > 0)
    words |= 2U << held_out.size();
  return words;
}

// The text without its hexadecimal words of at least `length` characters, which may be hashes.
std::string without_hashes(std::string_view text, std::size_t length) {
  std::string rest;
  std::size_t from = 0;
  for (const std::string_view word : runs_of(word_characters, text)) {
    if (word.size() < length || word.find_first_not_of("0123456789abcdefABCDEF") != npos) continue;
    const auto at = static_cast<std::size_t>(word.data() - text.data());
    rest += text.substr(from, at - from);
    from = at + word.size();
  }
  return rest.append(text.substr(from));
}

// A name, split at one of its numbers.
struct NumberedName {
  std::string_view before;
  std::string_view run;
  std::string_view after;
  std::uint64_t number = 0;

  std::string_view suffix() const { return after.substr(0, after.find('.')); }

  bool has_hash() const {
    return std::ranges::any_of(runs_of(word_characters, suffix()), [](std::string_view word) {
      return word.size() >= 4 && word.find_first_of(digits) != npos &&
             word.find_first_not_of(digits) != npos;
    });
  }
};

// Names that one number tells apart.
struct Series {
  explicit Series(std::span<const NumberedName> names)
      : before(names[0].before), after(names[0].after) {
    for (const NumberedName& name : names) {
      numbers.insert(name.number);
      if (name.run.size() > 1 && name.run.starts_with('0')) width = name.run.size();
    }
  }

  std::string_view before;  // this and `after` are taken from one of the names
  std::string_view after;
  std::size_t width = 0;  // 0 unless the numbers have leading zeros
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

using NameGroups = std::map<std::string, std::vector<NumberedName>>;

// Groups the names that are equal, apart from a hash, up to one of their numbers.
NameGroups group_by_start(std::span<const std::string> names) {
  NameGroups groups;
  for (const std::string_view name : names) {
    for (const std::string_view run : runs_of(digits, name)) {
      const auto number = parse_number<std::uint32_t>(run);
      const auto at = static_cast<std::size_t>(run.data() - name.data());
      const std::string_view after = name.substr(at + run.size());
      // Digits that run on into a hexadecimal word are part of a hash.
      if (!number || matches_glob("[a-f][0-9a-f][0-9a-f]*", after)) continue;
      groups[without_hashes(name.substr(0, at), 6)].push_back(
          {name.substr(0, at), run, after, *number});
    }
  }
  return groups;
}

// Splits a group into names that also have the same letters between the number and the extension.
NameGroups group_by_letters(std::span<const NumberedName> names) {
  NameGroups groups;
  for (const NumberedName& name : names) {
    std::string letters = without_hashes(name.suffix(), 4);
    std::erase_if(letters, [](char c) { return digits.find(c) != npos; });
    groups[std::string(name.before) + '\0' + letters].push_back(name);
  }
  return groups;
}

// Whether a group is one series, although its names may differ in a hash or a label. Each number
// must occur once, and must look like a counter, which those of "gpt2_web" and "gpt4_books" do not.
bool is_one_series(std::span<const NumberedName> names) {
  const Series series(names);
  const auto ends_word = [](const NumberedName& name) {
    return name.after.find_first_of(word_characters) != 0;
  };
  if (series.numbers.size() < names.size() || !std::ranges::all_of(names, ends_word)) return false;
  if (series.total()) return true;
  if (std::ranges::any_of(names, [&](auto& name) { return name.before != series.before; }))
    return series.width > 2 && *series.numbers.begin() <= 1;
  return series.width > 0 || std::ranges::any_of(names, &NumberedName::has_hash);
}

std::optional<std::uint64_t> first_missing(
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
      if (is_selected(series.name_of(number))) return number;
    }
    expected = bound + 1;
  }
  return std::nullopt;
}

// `own` with an asterisk for each word, such as a hash, that another of the names lacks.
std::string shared_words(std::string_view own, std::span<const NumberedName> names,
                         std::string_view NumberedName::* part) {
  std::string text(own);
  const std::vector<std::string_view> words = runs_of(word_characters, own);
  for (std::size_t i = words.size(); i-- > 0;) {
    if (words[i].size() > 1 &&
        std::ranges::any_of(names, [&](auto& name) { return (name.*part).find(words[i]) == npos; }))
      text.replace(static_cast<std::size_t>(words[i].data() - own.data()), words[i].size(), "*");
  }
  return text;
}

void check_series(std::string_view location, std::span<const NumberedName> names,
                  const std::function<bool(const std::string&)>& is_selected) {
  Series series(names);
  const auto missing = first_missing(series, is_selected);
  if (!missing) return;
  const std::string before = shared_words(series.before, names, &NumberedName::before);
  const std::string after = shared_words(series.after, names, &NumberedName::after);
  series.before = before;
  series.after = after;
  throw Error(ErrorKind::not_found,
              fmt::format("{}: the numbered shard {} is missing; download it, or give a list of "
                          "the files if the gap is meant",
                          location, quote(series.name_of(*missing))),
              ENOENT);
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
  for (const auto& [start, group] : group_by_start(names)) {
    if (is_one_series(group)) {
      check_series(location, group, is_selected);
      continue;
    }
    for (const auto& [letters, alike] : group_by_letters(group))
      check_series(location, alike, is_selected);
  }
}

}  // namespace headrace::dataset
