#include "format/manifest.hpp"

#include <algorithm>
#include <optional>

#include "format/digest.hpp"
#include "node/json_text.hpp"
#include "node/memory.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::format {
namespace {

using Json = nlohmann::json;

constexpr std::string_view manifest_start = R"({"headrace.digest":")";

bool lies_within(const Box& box, const Shape& shape) {
  if (box.corner.size() != shape.size() || box.shape.size() != shape.size()) return false;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (box.corner[d] > shape[d] || box.shape[d] > shape[d] - box.corner[d]) return false;
  }
  return true;
}

bool splits_bytes(const Box& box, const TensorInfo& tensor) {
  const unsigned bits = bit_width(tensor.dtype);
  if (box.shape == tensor.shape) return false;
  return std::ranges::any_of(
      std::initializer_list{box.corner.back(), box.shape.back(), tensor.shape.back()},
      [&](std::uint64_t elements) { return elements * bits % 8 != 0; });
}

bool intersect(const Box& a, const Box& b) {
  for (std::size_t d = 0; d < a.shape.size(); ++d) {
    if (std::max(a.corner[d], b.corner[d]) >=
        std::min(a.corner[d] + a.shape[d], b.corner[d] + b.shape[d])) {
      return false;
    }
  }
  return true;
}

// Sweeps along the dimension that is cut finest, so that each box meets few others.
bool any_overlap(std::vector<const Box*>& boxes, const Shape& shape) {
  if (boxes.size() < 2) return false;
  if (shape.empty()) return true;
  const auto cuts = [&](std::size_t d) {
    return shape[d] / std::max<std::uint64_t>(1, boxes[0]->shape[d]);
  };
  std::size_t d = 0;
  for (std::size_t other = 1; other < shape.size(); ++other) d = cuts(other) > cuts(d) ? other : d;
  std::ranges::sort(boxes, {}, [d](const Box* box) { return box->corner[d]; });
  for (auto first = boxes.begin(); first != boxes.end(); ++first) {
    const std::uint64_t end = (*first)->corner[d] + (*first)->shape[d];
    for (auto later = first + 1; later != boxes.end() && (*later)->corner[d] < end; ++later) {
      if (intersect(**first, **later)) return true;
    }
  }
  return false;
}

// Describes the fault, unless the boxes hold each element of the tensor exactly once.
std::optional<std::string> tiling_fault(const TensorInfo& tensor, std::vector<const Box*> boxes) {
  if (!checked_product(tensor.shape, bit_width(tensor.dtype))) return "has a size that overflows";
  std::uint64_t elements = 0;
  for (const Box* box : boxes) {
    if (!lies_within(*box, tensor.shape)) return "has a piece that lies outside it";
    if (splits_bytes(*box, tensor)) return "has a piece that splits a byte";
    elements += checked_product(box->shape, 1).value_or(0);
  }
  if (any_overlap(boxes, tensor.shape)) return "has pieces that overlap";
  if (boxes.empty() || elements != checked_product(tensor.shape, 1)) {
    return "has elements that no piece holds";
  }
  return std::nullopt;
}

class ManifestParser {
 public:
  explicit ManifestParser(std::string_view file) : file_(file) {}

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
      file.tiles.push_back(
          {number(piece.at("tensor")), {shape(piece.at("offsets")), shape(piece.at("shape"))}});
      expect(file.tiles.back().tensor < manifest_.tensors.size(), "a piece has no tensor");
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

void check_coverage(const Manifest& manifest, std::string_view file) {
  std::vector<std::vector<const Box*>> boxes(manifest.tensors.size());
  for (const Manifest::File& each : manifest.files) {
    for (const Manifest::Tile& tile : each.tiles) boxes[tile.tensor].push_back(&tile.box);
  }
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (const auto fault = tiling_fault(manifest.tensors[i], std::move(boxes[i]))) {
      fail(ErrorKind::format, "{}: tensor {} {}", file, quote(manifest.tensors[i].name), *fault);
    }
  }
}

bool looks_like_manifest(std::string_view start) { return start.starts_with(manifest_start); }

std::string manifest_text(const Manifest& manifest, std::string_view file) {
  check_coverage(manifest, file);
  using Ordered = nlohmann::ordered_json;
  Ordered tensors = Ordered::array();
  for (const auto& [name, dtype, shape] : manifest.tensors) {
    tensors.push_back({{"name", name}, {"dtype", to_string(dtype)}, {"shape", shape}});
  }
  Ordered files = Ordered::array();
  for (const auto& [name, digest, tiles] : manifest.files) {
    Ordered pieces = Ordered::array();
    for (const auto& [tensor, box] : tiles) {
      pieces.push_back({{"tensor", tensor}, {"offsets", box.corner}, {"shape", box.shape}});
    }
    files.push_back({{"name", name}, {"digest", digest}, {"pieces", std::move(pieces)}});
  }
  std::string text = fmt::format(R"({{{},"version":{},"tensors":{},"files":{},"metadata":{}}})"
                                 "\n",
                                 blank_digest, format_version, tensors.dump(), files.dump(),
                                 Json(manifest.metadata).dump());
  write_digest(text);
  return text;
}

Manifest parse_manifest(std::string_view text, std::string_view file) try {
  if (!verified_digest(text)) {
    fail(ErrorKind::checksum,
         "{}: does not match its digest: it is damaged, or was edited or saved again by another "
         "program; restore it from a copy",
         file);
  }
  ManifestParser parser(file);
  Manifest manifest;
  try {
    manifest = parser.parse(node::parse_json_object(text, file, ErrorKind::format));
  } catch (const Json::exception& error) {
    parser.expect(false, node::json_error_text(error));
  }
  check_coverage(manifest, file);
  return manifest;
} catch (const std::bad_alloc&) {
  throw node::out_of_host_memory(file);
}

}  // namespace headrace::format
