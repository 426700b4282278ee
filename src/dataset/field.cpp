#include "dataset/field.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "dataset/record_file.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::dataset {
namespace {

// Kernels count a record's elements in 32 bits.
constexpr std::uint64_t max_elements = std::uint64_t{1} << 31U;

template <class... Args>
[[noreturn]] void fail_field(const TensorInfo& field, fmt::format_string<Args...> format,
                             Args&&... args) {
  fail(ErrorKind::argument, "{} of {} {}: {}",
       field.name.empty() ? "the records" : "the records " + quote(field.name),
       to_string(field.dtype), format_shape(field.shape),
       fmt::format(format, std::forward<Args>(args)...));
}

bool holds_every_value(DType to, DType from) {
  if (!device::is_integer(to) || !device::is_integer(from) || to == DType::boolean) return false;
  const auto is_signed = [](DType dtype) { return to_string(dtype).starts_with('I'); };
  return from == DType::boolean ||
         (bit_width(to) > bit_width(from) && (is_signed(to) || !is_signed(from)));
}

DType delivered_dtype(const TensorInfo& stored, const Conversion& conversion) {
  const DType from = stored.dtype;
  const bool needs_float = normalizes(conversion);
  const DType to =
      conversion.dtype.value_or(needs_float && device::is_integer(from) ? DType::f32 : from);
  if (device::is_cast_target(to) && (device::is_integer(from) || device::is_cast_source(from)))
    return to;
  if (needs_float) fail_field(stored, "cannot be normalized into {}", to_string(to));
  if (to != from && !holds_every_value(to, from))
    fail_field(stored, "cannot be converted to {}, which lacks some of their values",
               to_string(to));
  return to;
}

std::size_t channel_axis(const TensorInfo& stored, std::optional<std::int64_t> given,
                         std::size_t channels) {
  const Shape& shape = stored.shape;
  if (!given) {
    const auto candidates = std::ranges::count(shape, channels);
    if (candidates > 1)
      fail_field(stored, "several axes have {} channels; give channel_axis", channels);
    if (candidates == 0)
      fail_field(stored, "no axis has the {} channels of mean and std", channels);
    return static_cast<std::size_t>(std::ranges::find(shape, channels) - shape.begin());
  }
  const auto axis = static_cast<std::size_t>(*given < 0 ? *given + std::ssize(shape) : *given);
  if (axis >= shape.size() || shape[axis] != channels)
    fail_field(stored, "axis {} does not have the {} channels of mean and std", *given, channels);
  return axis;
}

void add_normalizations(Field& field, const TensorInfo& stored, const Conversion& conversion) {
  const std::size_t channels = std::max(conversion.mean.size(), conversion.std.size());
  if (channels > device::RecordGather::max_channels)
    fail_field(stored, "at most {} channels are normalized", device::RecordGather::max_channels);
  const auto value = [&](const std::vector<float>& values, std::size_t channel, float fallback) {
    if (values.size() > 1 && values.size() < channels)
      fail_field(stored, "mean and std have different lengths");
    return values.empty() ? fallback : values[channel % values.size()];
  };
  for (std::size_t channel = 0; channel < channels; ++channel) {
    const device::Normalization normal{value(conversion.mean, channel, 0),
                                       value(conversion.std, channel, 1)};
    if (!std::isfinite(normal.mean) || !std::isnormal(normal.deviation))
      fail_field(stored, "mean and std must be finite, and std not 0");
    field.normalizations.push_back(normal);
  }
  field.gather.channels = static_cast<std::uint32_t>(channels);
  if (channels < 2) return;
  const std::size_t axis = channel_axis(stored, conversion.channel_axis, channels);
  for (const std::uint64_t size : std::span(stored.shape).subspan(axis + 1))
    field.gather.channel_step *= static_cast<std::uint32_t>(size);
}

Field make_field(const TensorInfo& stored, const Conversion& conversion, std::uint64_t shared) {
  if (bit_width(stored.dtype) < 8) fail_field(stored, "a dataset needs whole bytes");
  const std::uint64_t elements = checked_product(stored.shape, 1).value_or(max_elements);
  if (elements >= max_elements)
    fail_field(stored, "each must have under {} elements", max_elements);
  Field field{stored};
  field.delivered.dtype = delivered_dtype(stored, conversion);
  field.gather.element = device::Transform{stored.dtype, field.delivered.dtype}.element();
  field.gather.elements = static_cast<std::uint32_t>(elements);
  field.gather.step = static_cast<std::uint32_t>(elements - shared);
  add_normalizations(field, stored, conversion);
  return field;
}

// The conversion of one of several fields, when one dtype was given for all. It must not turn
// integer labels into floats, or masks into integers.
Conversion conversion_for_field(const Conversion& for_all, DType stored) {
  const auto dtype = for_all.dtype;
  const bool applies =
      dtype && stored != DType::boolean &&
      (device::is_integer(*dtype) ? device::is_integer(stored) : device::is_cast_source(stored));
  return {applies ? dtype : std::nullopt};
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
      conversion = conversion_for_field(conversion, field.dtype);
    }
    fields.push_back(make_field(field, conversion, shared_elements(options.cut)));
  }
  return fields;
}

}  // namespace headrace::dataset
