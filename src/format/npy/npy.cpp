#include "format/npy/npy.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::format::npy {
namespace {

constexpr std::string_view npy_magic = "\x93NUMPY";
constexpr std::uint64_t max_npy_header_size = MiB;

struct NpyFields {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<Shape> shape;
};

// Parses a .npy header, which is a Python dict literal with three keys.
class NpyHeaderParser {
 public:
  NpyHeaderParser(std::string_view text, std::string_view file) : rest_(text), file_(file) {}

  NpyFields entries() {
    NpyFields found;
    expect("{");
    items("}", [&] {
      const std::string_view key = string();
      expect(":");
      if (key == "descr") {
        found.descr = dtype();
      } else if (key == "fortran_order") {
        found.fortran_order = flag();
      } else if (key == "shape") {
        found.shape = sizes();
      } else {
        refuse();
      }
    });
    skip_space();
    if (!rest_.empty() || !found.descr || !found.fortran_order || !found.shape) refuse();
    return found;
  }

 private:
  [[noreturn]] void refuse() const {
    fail(ErrorKind::format, "{}: its .npy header is damaged, before {}", file_,
         rest_.empty() ? "its end" : quote(trim(rest_.substr(0, 24))));
  }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  void skip_space() { take(rest_.find_first_not_of(" \t\r\n")); }

  bool accept(std::string_view token) {
    skip_space();
    return rest_.starts_with(token) && !take(token.size()).empty();
  }
  void expect(std::string_view token) {
    if (!accept(token)) refuse();
  }

  void items(std::string_view closing, const std::function<void()>& item) {
    while (!accept(closing)) {
      item();
      if (!accept(",")) return expect(closing);
    }
  }

  std::string_view string() {
    accept("u");  // Python 2 may have written it
    const std::string_view mark = accept("\"") ? "\"" : "'";
    if (mark == "'") expect(mark);
    const std::string_view text = take(rest_.find(mark));
    expect(mark);
    return text;
  }

  std::string_view dtype() {
    if (!accept("[")) return string();
    fail(ErrorKind::format,
         "{}: holds a structured array; save its fields as the tensors of a safetensors file",
         file_);
  }

  bool flag() {
    if (accept("True")) return true;
    expect("False");
    return false;
  }

  Shape sizes() {
    Shape shape;
    expect("(");
    items(")", [&] {
      const auto size = parse_number<std::uint64_t>(take(rest_.find_first_not_of("0123456789")));
      if (!size) refuse();
      shape.push_back(*size);
      accept("L");
    });
    return shape;
  }

  std::string_view rest_;
  const std::string_view file_;
};

DType npy_dtype(std::string_view descr, std::string_view file) {
  using Known = std::pair<std::string_view, DType>;
  constexpr std::array<Known, 13> known{{{"b1", DType::boolean},
                                         {"u1", DType::u8},
                                         {"i1", DType::i8},
                                         {"u2", DType::u16},
                                         {"i2", DType::i16},
                                         {"u4", DType::u32},
                                         {"i4", DType::i32},
                                         {"u8", DType::u64},
                                         {"i8", DType::i64},
                                         {"f2", DType::f16},
                                         {"f4", DType::f32},
                                         {"f8", DType::f64},
                                         {"c8", DType::c64}}};
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  if (code.starts_with('O')) {
    fail(ErrorKind::format,
         "{}: holds an object array, which is a pickle and is never opened; save an array of "
         "numbers",
         file);
  }
  const auto* const found = std::ranges::find(known, code, &Known::first);
  if (found == known.end()) {
    fail(ErrorKind::format, "{}: its dtype {} is not supported{}", file, quote(descr),
         code.starts_with('V') ? "; .npy cannot name bfloat16 or float8, but safetensors can" : "");
  }
  if (descr.starts_with('>') && bit_width(found->second) > 8) {
    fail(ErrorKind::format, "{}: holds a big-endian array; save array.astype('<{}')", file, code);
  }
  return found->second;
}

Extent find_header(std::string_view start, std::uint64_t file_size, std::string_view file) {
  constexpr std::size_t length_at = npy_magic.size() + 2;
  if (start.size() < length_at) fail_truncated(file, file_size, length_at - file_size, false);
  const auto major = static_cast<unsigned char>(start[npy_magic.size()]);
  if (major < 1 || major > 3) {
    fail(ErrorKind::format, "{}: is .npy of version {}, and only 1 to 3 are known", file, +major);
  }
  const std::size_t width = major == 1 ? 2 : 4;
  Extent header{length_at + width};
  if (start.size() >= header.offset) std::memcpy(&header.size, &start[length_at], width);
  if (header.end() > file_size) fail_truncated(file, file_size, header.end() - file_size, false);
  if (header.size > max_npy_header_size) {
    fail(ErrorKind::format, "{}: its .npy header is {} bytes, and may be at most {}", file,
         header.size, max_npy_header_size);
  }
  return header;
}

bool sniff_npy(std::string_view start) { return start.starts_with(npy_magic); }

TensorIndex parse_npy(const FileProbe& probe, bool /*wants_checksums*/) {
  const auto& [file, file_size, start, read] = probe;
  const Extent header = find_header(start, file_size, file);
  const std::string text = header.end() <= start.size()
                               ? std::string(start.substr(header.offset, header.size))
                               : read(header);
  const auto [descr, fortran_order, shape] = NpyHeaderParser(text, file).entries();
  const TensorInfo info{"", npy_dtype(*descr, file), *shape};

  const auto bytes = checked_product(info.shape, bit_width(info.dtype) / 8);
  if (!bytes) fail(ErrorKind::format, "{}: its shape {} is too large", file, format_shape(*shape));
  const auto long_axes = std::ranges::count_if(*shape, [](std::uint64_t n) { return n > 1; });
  if (*fortran_order && long_axes > 1 && *bytes > 0) {
    fail(ErrorKind::format, "{}: is in Fortran order; save numpy.ascontiguousarray(array)", file);
  }
  const std::uint64_t held = file_size - header.end();
  if (*bytes > held) fail_truncated(file, file_size, *bytes - held, true);
  if (*bytes < held) {
    fail(ErrorKind::format, "{}: has {} stray bytes after its array; save one array to a file",
         file, held - *bytes);
  }
  return {.entries = {{info, header.end()}}};
}

constexpr std::array<std::string_view, 1> npy_extensions{".npy"};

}  // namespace

const Format npy_format{npy_extensions, sniff_npy, parse_npy, false};

}  // namespace headrace::format::npy
