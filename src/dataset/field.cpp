#include "field.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "fail.hpp"
#include "record_file.hpp"
#include "text.hpp"

namespace headrace {
namespace {

// Kernels count a record's elements in 32 bits.
constexpr std::uint64_t most_elements = std::uint64_t{1} << 31U;

template <class... Args>
[[noreturn]] void refuse(const TensorInfo& field, fmt::format_string<Args...> format,
                         Args&&... args) {
  fail(ErrorKind::argument, "{} of {} {}: {}",
       field.name.empty() ? "the records" : "the records " + quote(field.name),
       to_string(field.dtype), format_shape(field.shape),
       fmt::format(format, std::forward<Args>(args)...));
}

bool holds_every_value(DType to, DType from) {
  if (!is_integer(to) || !is_integer(from) || to == DType::boolean) return false;
  const auto is_signed = [](DType dtype) { return to_string(dtype).starts_with('I'); };
  return from == DType::boolean ||
         (bit_width(to) > bit_width(from) && (is_signed(to) || !is_signed(from)));
}

DType delivered_dtype(const TensorInfo& stored, const Conversion& conversion) {
  const DType from = stored.dtype;
  const bool needs_float = normalizes(conversion);
  const DType to = conversion.dtype.value_or(needs_float && is_integer(from) ? DType::f32 : from);
  if (is_cast_target(to) && (is_integer(from) || is_cast_source(from))) return to;
  if (needs_float) refuse(stored, "cannot be normalized into {}", to_string(to));
  if (to != from && !holds_every_value(to, from))
    refuse(stored, "cannot be converted to {}, which lacks some of their values", to_string(to));
  return to;
}

std::size_t channel_axis(const TensorInfo& stored, std::optional<std::int64_t> given,
                         std::size_t channels) {
  const Shape& shape = stored.shape;
  if (!given) {
    const auto candidates = std::ranges::count(shape, channels);
    if (candidates > 1)
      refuse(stored, "several axes have {} channels; give channel_axis", channels);
    if (candidates == 0) refuse(stored, "no axis has the {} channels of mean and std", channels);
    return static_cast<std::size_t>(std::ranges::find(shape, channels) - shape.begin());
  }
  const auto axis = static_cast<std::size_t>(*given < 0 ? *given + std::ssize(shape) : *given);
  if (axis >= shape.size() || shape[axis] != channels)
    refuse(stored, "axis {} does not have the {} channels of mean and std", *given, channels);
  return axis;
}

void add_normals(Field& field, const TensorInfo& stored, const Conversion& conversion) {
  const std::size_t channels = std::max(conversion.mean.size(), conversion.std.size());
  if (channels > RecordGather::most_channels)
    refuse(stored, "at most {} channels are normalized", RecordGather::most_channels);
  const auto value = [&](const std::vector<float>& values, std::size_t channel, float usual) {
    if (values.size() > 1 && values.size() < channels)
      refuse(stored, "mean and std have different lengths");
    return values.empty() ? usual : values[channel % values.size()];
  };
  for (std::size_t channel = 0; channel < channels; ++channel) {
    const Normal normal{value(conversion.mean, channel, 0), value(conversion.std, channel, 1)};
    if (!std::isfinite(normal.mean) || !std::isnormal(normal.deviation))
      refuse(stored, "mean and std must be finite, and std not 0");
    field.normals.push_back(normal);
  }
  field.gather.channels = static_cast<std::uint32_t>(channels);
  if (channels < 2) return;
  const std::size_t axis = channel_axis(stored, conversion.channel_axis, channels);
  for (const std::uint64_t size : std::span(stored.shape).subspan(axis + 1))
    field.gather.channel_step *= static_cast<std::uint32_t>(size);
}

Field make_field(const TensorInfo& stored, const Conversion& conversion, std::uint64_t shared) {
  if (bit_width(stored.dtype) < 8) refuse(stored, "a dataset needs whole bytes");
  const std::uint64_t elements = checked_product(stored.shape, 1).value_or(most_elements);
  if (elements >= most_elements) refuse(stored, "each must have under {} elements", most_elements);
  Field field{stored};
  field.delivered.dtype = delivered_dtype(stored, conversion);
  field.gather.element = Transform{stored.dtype, field.delivered.dtype}.element();
  field.gather.elements = static_cast<std::uint32_t>(elements);
  field.gather.step = static_cast<std::uint32_t>(elements - shared);
  add_normals(field, stored, conversion);
  return field;
}

// One dtype for all must not turn labels into floats, or masks into integers.
Conversion share_of(const Conversion& for_all, DType stored) {
  const auto dtype = for_all.dtype;
  const bool suits = dtype && stored != DType::boolean &&
                     (is_integer(*dtype) ? is_integer(stored) : is_cast_source(stored));
  return {suits ? dtype : std::nullopt};
}

}  // namespace

std::vector<Field> make_fields(std::span<const TensorInfo> stored, const DatasetOptions& options) {
  std::vector<std::string> names;
  for (const TensorInfo& field : stored) names.push_back(field.name);
  for (const auto& [name, conversion] : options.conversions) {
    if (std::ranges::count(names, name) > 0) continue;
    fail(ErrorKind::argument, "the records have no field {} to convert, {}", quote(name),
         names == std::vector<std::string>{""} ? "as they are arrays"
                                               : "only " + format_names(names));
  }
  if (stored.size() > 1 && normalizes(options.conversion)) {
    fail(ErrorKind::argument, "the records have the fields {}, so give mean and std by name",
         format_names(names));
  }
  std::vector<Field> fields;
  for (const TensorInfo& field : stored) {
    Conversion conversion = options.conversion;
    if (const auto own = options.conversions.find(field.name); own != options.conversions.end()) {
      conversion = own->second;
    } else if (stored.size() > 1) {
      conversion = share_of(conversion, field.dtype);
    }
    fields.push_back(make_field(field, conversion, shared_elements(options.cut)));
  }
  return fields;
}

}  // namespace headrace
