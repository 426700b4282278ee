#include "manifest.hpp"

#include "fail.hpp"
#include "headrace/detail/memory.hpp"
#include "json_text.hpp"
#include "seal.hpp"

namespace headrace {
namespace {

using Json = nlohmann::json;

constexpr std::string_view opening = R"({"headrace.digest":")";

void check_coverage(const Manifest& manifest, std::string_view file) {
  std::vector<std::vector<const Box*>> boxes(manifest.tensors.size());
  for (const Manifest::File& each : manifest.files) {
    for (const Manifest::Part& part : each.parts) boxes[part.tensor].push_back(&part.box);
  }
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (const auto fault = tiling_fault(manifest.tensors[i], std::move(boxes[i]))) {
      fail(ErrorKind::format, "{}: tensor {} {}", file, quote(manifest.tensors[i].name), *fault);
    }
  }
}

class Parser {
 public:
  explicit Parser(std::string_view file) : file_(file) {}

  Manifest parse(const Json& json) {
    check_version(number(json.at("version")), file_);
    for (const Json& tensor : list(json.at("tensors"))) {
      const auto dtype = find_dtype(tensor.at("dtype").get<std::string>());
      expect(dtype.has_value(), "a dtype is unknown");
      manifest_.tensors.push_back({tensor.at("name"), *dtype, shape(tensor.at("shape"))});
    }
    for (const Json& each : list(json.at("files"))) add_file(each);
    json.at("metadata").get_to(manifest_.metadata);
    return std::move(manifest_);
  }

  void expect(bool holds, std::string_view cause) const {
    if (!holds) fail(ErrorKind::format, "{}: is not a valid manifest: {}", file_, cause);
  }

 private:
  void add_file(const Json& json) {
    Manifest::File file{json.at("name"), json.at("digest")};
    expect(!file.name.empty() && !file.name.starts_with('.') &&
               file.name.find_first_of(std::string_view("/\0", 2)) == std::string::npos,
           "a file is not in its folder");
    for (const Json& piece : list(json.at("pieces"))) {
      file.parts.push_back(
          {number(piece.at("tensor")), {shape(piece.at("offsets")), shape(piece.at("shape"))}});
      expect(file.parts.back().tensor < manifest_.tensors.size(), "a piece has no tensor");
    }
    manifest_.files.push_back(std::move(file));
  }

  static const Json::array_t& list(const Json& json) {
    return json.get_ref<const Json::array_t&>();
  }

  std::uint64_t number(const Json& json) const {
    expect(json.is_number_unsigned(), "a number is not an unsigned integer");
    return json.get<std::uint64_t>();
  }

  Shape shape(const Json& json) const {
    Shape sizes;
    for (const Json& size : list(json)) sizes.push_back(number(size));
    return sizes;
  }

  std::string_view file_;
  Manifest manifest_;
};

}  // namespace

bool looks_like_manifest(std::string_view start) { return start.starts_with(opening); }

std::string manifest_text(const Manifest& manifest, std::string_view file) {
  check_coverage(manifest, file);
  using Ordered = nlohmann::ordered_json;
  Ordered tensors = Ordered::array();
  for (const auto& [name, dtype, shape] : manifest.tensors) {
    tensors.push_back({{"name", name}, {"dtype", to_string(dtype)}, {"shape", shape}});
  }
  Ordered files = Ordered::array();
  for (const auto& [name, digest, parts] : manifest.files) {
    Ordered pieces = Ordered::array();
    for (const auto& [tensor, box] : parts) {
      pieces.push_back({{"tensor", tensor}, {"offsets", box.corner}, {"shape", box.shape}});
    }
    files.push_back({{"name", name}, {"digest", digest}, {"pieces", std::move(pieces)}});
  }
  std::string text = fmt::format(R"({{{},"version":{},"tensors":{},"files":{},"metadata":{}}})"
                                 "\n",
                                 blank_seal, format_version, tensors.dump(), files.dump(),
                                 Json(manifest.metadata).dump());
  seal(text);
  return text;
}

Manifest parse_manifest(std::string_view text, std::string_view file) try {
  if (!intact_seal(text)) {
    fail(ErrorKind::checksum,
         "{}: does not match its digest: it is damaged, or was edited or saved again by another "
         "program; restore it from a copy",
         file);
  }
  Parser parser(file);
  Manifest manifest;
  try {
    manifest = parser.parse(parse_json_object(text, file, ErrorKind::format));
  } catch (const Json::exception& error) {
    parser.expect(false, json_error_text(error));
  }
  check_coverage(manifest, file);
  return manifest;
} catch (const std::bad_alloc&) {
  throw detail::out_of_host_memory(file);
}

}  // namespace headrace
