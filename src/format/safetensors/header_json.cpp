// The JSON of a safetensors header. The parse is streaming, so that a header of many tensors costs
// no document tree.
//
// It takes what the safetensors package takes, oddities included: an entry may be the array
// [dtype, shape, data_offsets], and a dtype may be the object {"F32": null}.
#include "format/safetensors/safetensors.hpp"

#include <array>
#include <bitset>

#include "node/json_text.hpp"
#include "util/cancel.hpp"
#include "util/error.hpp"

namespace headrace::format::safetensors {
namespace {

using Json = nlohmann::json;

// What a JSON value stands for. The first three are an entry's fields, in the array form's order.
enum class Role : std::uint8_t {
  dtype,
  shape,
  offsets,
  document,
  entry,
  metadata,
  metadata_value,
  dtype_payload,
  dimension,
  offset,
  ignored
};

constexpr std::array<std::string_view, 3> field_names{"dtype", "shape", "data_offsets"};

class HeaderEvents {
 public:
  explicit HeaderEvents(std::string_view file) : file_(file) {}
  Header take() { return std::move(header_); }

  bool null() {
    const Role role = begin_value();
    return role == Role::metadata || role == Role::dtype_payload || ignore(role);
  }
  bool boolean(bool /*value*/) { return ignore(begin_value()); }
  bool number_integer(std::int64_t /*value*/) { return ignore(begin_value()); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return ignore(begin_value()); }
  bool binary(Json::binary_t& /*value*/) { return ignore(begin_value()); }

  bool number_unsigned(std::uint64_t value) {
    const Role role = begin_value();
    if (role == Role::dimension) {
      tensor_.info.shape.push_back(value);
    } else if (role == Role::offset) {
      (open_.back().values == 1 ? tensor_.begin : tensor_.end) = value;
    } else {
      ignore(role);
    }
    return true;
  }

  bool string(std::string& value) {
    const Role role = begin_value();
    if (role == Role::dtype) {
      set_dtype(value);
    } else if (role == Role::metadata_value) {
      (*header_.metadata)[key_] = value;
    } else {
      ignore(role);
    }
    return true;
  }

  bool key(std::string& key) {
    key_ = key;
    return true;
  }

  bool start_object(std::size_t /*size*/) {
    const Role role = begin_value();
    if (role == Role::metadata) {
      header_.metadata.emplace();
    } else if (role != Role::document && role != Role::entry && role != Role::dtype) {
      ignore(role);
    }
    return enter(role, false);
  }

  bool start_array(std::size_t /*size*/) {
    const Role role = begin_value();
    if (role != Role::entry && role != Role::shape && role != Role::offsets) ignore(role);
    return enter(role, true);
  }

  bool end_object() { return leave(); }
  bool end_array() { return leave(); }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) {
    fail(ErrorKind::format, "{}: the header is not valid JSON: {}", file_,
         node::json_error_text(error));
  }

 private:
  struct Container {
    Role role;
    bool is_array;
    std::size_t values = 0;
  };

  Role begin_value() {
    if (open_.empty()) return Role::document;
    Container& parent = open_.back();
    ++parent.values;
    switch (parent.role) {
      case Role::document:
        return begin_member();
      case Role::entry:
        return begin_field(parent);
      case Role::metadata:
        return Role::metadata_value;
      case Role::shape:
        return Role::dimension;
      case Role::offsets:
        return Role::offset;
      case Role::dtype:
        set_dtype(key_);
        return Role::dtype_payload;
      default:
        return Role::ignored;
    }
  }

  Role begin_member() {
    if (key_ == "__metadata__") {
      if (std::exchange(has_metadata_, true)) reject_header("has __metadata__ twice");
      return Role::metadata;
    }
    tensor_ = {};
    tensor_.info.name = key_;
    fields_.reset();
    return Role::entry;
  }

  Role begin_field(const Container& entry) {
    const auto field =
        entry.is_array
            ? entry.values - 1
            : static_cast<std::size_t>(std::ranges::find(field_names, key_) - field_names.begin());
    if (field >= field_names.size()) {
      if (entry.is_array) reject(Role::entry);
      return Role::ignored;
    }
    if (fields_[field]) reject_tensor(fmt::format("has {} twice", field_names.at(field)));
    fields_.set(field);
    return static_cast<Role>(field);
  }

  bool enter(Role role, bool is_array) {
    if (open_.size() == node::max_json_depth) {
      reject_header(fmt::format("nests deeper than {} levels", node::max_json_depth));
    }
    open_.push_back({role, is_array});
    return true;
  }

  bool leave() {
    const Container done = open_.back();
    open_.pop_back();
    if (done.role == Role::offsets && done.values != 2) reject(Role::offsets);
    if (done.role == Role::dtype && done.values != 1) reject(Role::dtype);
    if (done.role == Role::entry) {
      for (std::size_t field = 0; field < field_names.size(); ++field) {
        if (!fields_[field]) reject_tensor(fmt::format("has no {}", field_names.at(field)));
      }
      header_.tensors.push_back(std::move(tensor_));
      check_cancelled_sometimes(header_.tensors.size());
    }
    return true;
  }

  void set_dtype(const std::string& name) {
    const auto dtype = find_dtype(name);
    if (!dtype) reject_tensor(fmt::format("has the unknown dtype {}", quote(name)));
    tensor_.info.dtype = *dtype;
  }

  // Rejects a value unless it belongs to an unknown field, which may have any type.
  bool ignore(Role role) const {
    if (role != Role::ignored) reject(role);
    return true;
  }

  [[noreturn]] void reject(Role role) const {
    switch (role) {
      case Role::document:
        reject_header("is not a JSON object");
      case Role::metadata:
      case Role::metadata_value:
        reject_header("has __metadata__ that does not map strings to strings");
      case Role::dtype:
      case Role::dtype_payload:
        reject_tensor("has a dtype that is not a string");
      case Role::shape:
      case Role::dimension:
        reject_tensor("has a shape that is not a list of unsigned integers");
      case Role::offsets:
      case Role::offset:
        reject_tensor("has data_offsets that are not two unsigned integers");
      default:
        reject_tensor("is not an object with dtype, shape and data_offsets");
    }
  }

  [[noreturn]] void reject_header(std::string_view cause) const {
    fail(ErrorKind::format, "{}: the header {}", file_, cause);
  }

  [[noreturn]] void reject_tensor(std::string_view cause) const {
    fail(ErrorKind::format, "{}: tensor {} {}", file_, quote(tensor_.info.name), cause);
  }

  std::string_view file_;
  Header header_;
  std::vector<Container> open_;
  std::string key_;
  StoredTensor tensor_;    // the entry being read
  std::bitset<3> fields_;  // which of its fields have come
  bool has_metadata_ = false;
};

}  // namespace

Header read_header_json(std::string_view json, std::string_view file) {
  // The JSON library skips a byte order mark and stops at a NUL. The safetensors package does
  // neither.
  if (json.starts_with('\xef')) {
    fail(ErrorKind::format, "{}: the header starts with a byte order mark, not with JSON", file);
  }
  if (const std::size_t nul = json.find('\0'); nul != std::string_view::npos) {
    fail(ErrorKind::format, "{}: the header is not valid JSON: it has a NUL at byte {}", file, nul);
  }
  HeaderEvents events(file);
  Json::sax_parse(json, &events);
  return events.take();
}

}  // namespace headrace::format::safetensors
