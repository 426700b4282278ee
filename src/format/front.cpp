#include "front.hpp"

#include <algorithm>

#include "checksums.hpp"
#include "fail.hpp"
#include "packed.hpp"
#include "seal.hpp"
#include "sniff.hpp"

namespace headrace {

Front parse_front(const ReadExtent& read, std::uint64_t file_size, std::string_view file,
                  const Poll& poll) {
  const std::string start = read({0, std::min<std::uint64_t>(file_size, sniff_size)});
  if (looks_packed(start)) return parse_packed_front(start, read, file_size, file, poll);
  Front front;
  try {
    front.text = read({0, length_prefix_size + header_size(start, file_size, file)});
    front.header = parse_header(std::string_view(front.text).substr(length_prefix_size),
                                file_size - front.text.size(), file, poll);
  } catch (const Error& error) {
    // Under an intact digest the fault lies elsewhere, as in a file whose data is truncated.
    if (error.kind() != ErrorKind::format || !has_own_key_layout(start) || intact_seal(front.text))
      throw;
    fail(ErrorKind::checksum,
         "{}: the header is damaged or incomplete; restore the file from a copy ({})", file,
         error.what());
  }
  return front;
}

}  // namespace headrace
