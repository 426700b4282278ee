#include "format/sniff.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::format {

using namespace std::string_view_literals;

bool looks_like_header_length(std::string_view start) {
  // The length can begin with any byte, but its upper half is always zero.
  return start.size() >= 8 && start.substr(4, 4) == "\0\0\0\0"sv;
}

bool looks_like_json(std::string_view start) {
  if (looks_like_header_length(start)) return false;
  if (is_utf16(start)) {
    const std::size_t first = start.find_first_not_of(" \t\r\n\0"sv, 2);
    return first != std::string_view::npos && start[first] == '{';
  }
  return trim(start).starts_with('{') && start.find('\0') == std::string_view::npos;
}

bool is_lfs_pointer(std::string_view start) {
  return lower_case(trim(start)).starts_with("version https://git-lfs");
}

bool is_web_page(std::string_view start) {
  const std::string text = lower_case(trim(start));
  return std::ranges::any_of(std::array{"<!doctype", "<html", "<head", "<body", "<?xml", "<!--"},
                             [&](const char* tag) { return text.starts_with(tag); });
}

std::optional<std::string_view> foreign_format(std::string_view start) {
  if (start.empty()) return "an empty file, like a download that never began; download it again";
  if (start.size() >= 8 && start.find_first_not_of('\0') == std::string_view::npos) {
    return "a run of zeros, like a half-finished download; download it again";
  }
  if (is_lfs_pointer(start)) {
    return "a Git LFS pointer; run 'git lfs pull' to fetch the file itself";
  }
  if (is_web_page(start)) {
    return "an HTML or XML page, probably a server's error; check the download's address and "
           "access token";
  }
  if (start.starts_with("GGUF")) return "a GGUF file";
  if (start.starts_with("PK\x03\x04")) return "a zip archive, such as torch.save writes";
  if (start.starts_with("\x93NUMPY")) return "a NumPy .npy file";
  if (start.starts_with("\x1f\x8b\x08")) return "a gzip file; decompress it first";
  const bool pickle = start.size() > 2 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
  if (pickle && start.find("\0\0\0\0{\""sv) != 4) {
    return "a Python pickle, which is read only as torch.save writes it with its default protocol";
  }
  const auto is_text = [](unsigned char c) { return std::iscntrl(c) == 0 || std::isspace(c) != 0; };
  if (start.size() > 8 && std::ranges::all_of(start, is_text)) {
    return "text that does not begin with '{', as an index must";
  }
  return std::nullopt;
}

void fail_truncated(std::string_view file, std::uint64_t size, std::uint64_t missing, bool exact) {
  fail(ErrorKind::format,
       "{}: is truncated, like a half-finished download: it has {} bytes, and {}{} bytes are "
       "missing; download it again",
       file, size, exact ? "" : "at least ", missing);
}

}  // namespace headrace::format
