#include "util/glob.hpp"

#include <algorithm>
#include <array>
#include <locale>
#include <optional>
#include <utility>

namespace headrace::inline util {
namespace {

// Removes the first UTF-8 character and returns its bytes, which compare as code points do.
std::string_view take_character(std::string_view& text) {
  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(text[i]); };
  std::size_t size = 1;
  while (byte(0) >= 0xc0 && size < text.size() && (byte(size) & 0xc0U) == 0x80) ++size;
  const std::string_view character = text.substr(0, size);
  text.remove_prefix(size);
  return character;
}

bool is_in_class(std::string_view name, std::string_view character) {
  using Type = std::ctype_base;
  using Class = std::pair<std::string_view, Type::mask>;
  constexpr std::array<Class, 12> classes{{{"alnum", Type::alnum},
                                           {"alpha", Type::alpha},
                                           {"blank", Type::blank},
                                           {"cntrl", Type::cntrl},
                                           {"digit", Type::digit},
                                           {"graph", Type::graph},
                                           {"lower", Type::lower},
                                           {"print", Type::print},
                                           {"punct", Type::punct},
                                           {"space", Type::space},
                                           {"upper", Type::upper},
                                           {"xdigit", Type::xdigit}}};
  const auto* const found = std::ranges::find(classes, name, &Class::first);
  return found != classes.end() &&
         std::use_facet<std::ctype<char>>(std::locale::classic()).is(found->second, character[0]);
}

// Removes the set that begins the glob, and returns whether it has the character. If the set is
// never closed, removes nothing and returns nothing.
std::optional<bool> take_set(std::string_view& glob, std::string_view character) {
  std::string_view rest = glob.substr(1);
  const bool is_negated = rest.starts_with('!') || rest.starts_with('^');
  if (is_negated) rest.remove_prefix(1);
  bool has = false;
  for (bool is_first = true; !rest.empty(); is_first = false) {
    if (rest.starts_with(']') && !is_first) {
      glob = rest.substr(1);
      return has != is_negated;
    }
    const std::size_t end = rest.starts_with("[:") ? rest.find(":]", 2) : std::string_view::npos;
    if (end != std::string_view::npos) {
      has = has || is_in_class(rest.substr(2, end - 2), character);
      rest.remove_prefix(end + 2);
      continue;
    }
    const std::string_view low = take_character(rest);
    std::string_view high = low;
    if (rest.size() > 1 && rest[0] == '-' && rest[1] != ']') {
      rest.remove_prefix(1);
      high = take_character(rest);
    }
    has = has || (low <= character && character <= high);
  }
  return std::nullopt;
}

// Removes one item, which is not a star, from the glob, and says whether the character matches it.
bool take_item(std::string_view& glob, std::string_view character) {
  if (const auto has = glob.starts_with('[') ? take_set(glob, character) : std::nullopt)
    return *has;
  const std::string_view item = take_character(glob);
  return item == "?" || item == character;
}

}  // namespace

bool matches_glob(std::string_view glob, std::string_view text) {
  // What follows the latest star in the glob, and in the text. No earlier star needs to take more.
  std::optional<std::pair<std::string_view, std::string_view>> after_star;
  while (!text.empty()) {
    if (glob.starts_with('*')) {
      glob.remove_prefix(1);
      after_star = {glob, text};
    } else if (glob.empty() || !take_item(glob, take_character(text))) {
      if (!after_star) return false;
      take_character(after_star->second);
      glob = after_star->first;
      text = after_star->second;
    }
  }
  return glob.find_first_not_of('*') == std::string_view::npos;
}

}  // namespace headrace::inline util
