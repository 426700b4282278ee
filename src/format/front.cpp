#include "front.hpp"

#include <algorithm>

#include "packed.hpp"
#include "sniff.hpp"

namespace headrace {

Front parse_front(const ReadExtent& read, std::uint64_t file_size, std::string_view file,
                  const Poll& poll) {
  const std::string start = read({0, std::min<std::uint64_t>(file_size, sniff_size)});
  if (looks_packed(start)) return parse_packed_front(start, read, file_size, file, poll);
  Front front{read({0, length_prefix_size + header_size(start, file_size, file)})};
  front.header = parse_header(std::string_view(front.text).substr(length_prefix_size),
                              file_size - front.text.size(), file, poll);
  return front;
}

}  // namespace headrace
