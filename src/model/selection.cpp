#include "model/selection.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "device/convert.hpp"
#include "util/error.hpp"
#include "util/glob.hpp"
#include "util/text.hpp"

namespace headrace::model {
namespace {

std::vector<std::string_view> sorted_names(const ModelReader& model) {
  std::vector<std::string_view> names;
  names.reserve(model.tensors().size());
  for (const TensorInfo& tensor : model.tensors()) names.emplace_back(tensor.name);
  std::ranges::sort(names);
  return names;
}

// A glob is tried only on names with this start, so that a glob for each layer stays cheap.
std::string_view literal_start(std::string_view glob) {
  return glob.substr(0, glob.find_first_of(glob_wildcards));
}

bool matches_any_name(std::string_view glob, std::span<const std::string_view> sorted) {
  const std::string_view start = literal_start(glob);
  for (auto name = std::ranges::lower_bound(sorted, start);
       name != sorted.end() && name->starts_with(start); ++name) {
    if (matches_glob(glob, *name)) return true;
  }
  return false;
}

// The globs must be sorted by their literal starts.
bool matches_any_glob(std::span<const std::string> globs, std::string_view name) {
  for (std::size_t size = 0; size <= name.size() && !globs.empty(); ++size) {
    const auto tried = std::ranges::equal_range(globs, name.substr(0, size), {}, literal_start);
    if (std::ranges::any_of(tried, [&](const auto& glob) { return matches_glob(glob, name); }))
      return true;
    globs = {tried.end(), globs.end()};
  }
  return false;
}

// The tensors that may be selected, in file order. A request for a few names of a large model must
// not visit them all.
std::vector<std::size_t> candidates(const ModelReader& model, const LoadOptions& options) {
  const auto is_stored = [&](const std::string& name) { return model.find(name).has_value(); };
  if (options.names && std::ranges::all_of(*options.names, is_stored)) {
    std::set<std::size_t> named;
    for (const std::string& name : *options.names) named.insert(model.index_of(name));
    return {named.begin(), named.end()};
  }
  std::vector<std::size_t> all(model.tensors().size());
  std::iota(all.begin(), all.end(), std::size_t{0});
  return all;
}

std::uint64_t clip_bound(std::int64_t bound, std::uint64_t size) {
  if (bound >= 0) return std::min(static_cast<std::uint64_t>(bound), size);
  return size - std::min(0 - static_cast<std::uint64_t>(bound), size);
}

std::vector<IndexRange> resolve_slices(const TensorInfo& tensor, std::span<const Slice> slices) {
  if (slices.size() > tensor.shape.size()) {
    fail(ErrorKind::argument, "tensor {} has shape {}, so it cannot take {} slices",
         quote(tensor.name), format_shape(tensor.shape), slices.size());
  }
  std::vector<IndexRange> ranges;
  bool whole = true;
  for (const std::uint64_t size : tensor.shape) {
    const Slice slice = ranges.size() < slices.size() ? slices[ranges.size()] : Slice{};
    if (slice.step <= 0) {
      fail(ErrorKind::argument, "tensor {}: a slice's step must be positive, not {}",
           quote(tensor.name), slice.step);
    }
    const std::uint64_t start = slice.start ? clip_bound(*slice.start, size) : 0;
    const std::uint64_t stop = slice.stop ? clip_bound(*slice.stop, size) : size;
    const auto step = static_cast<std::uint64_t>(slice.step);
    const std::uint64_t count = start < stop ? (stop - start - 1) / step + 1 : 0;
    ranges.push_back({start, count, count > 1 ? step : 1});
    whole = whole && count == size;
  }
  if (whole) ranges.clear();
  return ranges;
}

void check_sub_byte_slice(const TensorInfo& tensor, const IndexRange& last) {
  const unsigned bits = bit_width(tensor.dtype);
  const auto on_byte = [&](std::uint64_t elements) { return elements * bits % 8 == 0; };
  if (bits >= 8 || (last.step == 1 && on_byte(last.start) && on_byte(last.count) &&
                    on_byte(tensor.shape.back())))
    return;
  fail(ErrorKind::argument,
       "tensor {} is {}, which is packed, and this slice would split its bytes", quote(tensor.name),
       to_string(tensor.dtype));
}

}  // namespace

void Subtensor::expand_ranges(const Shape& shape) {
  if (!ranges.empty()) return;
  for (const std::uint64_t size : shape) ranges.push_back({0, size});
}

void Selection::add(const ModelReader& model, std::size_t tensor, std::span<const Slice> slices,
                    std::optional<DType> dtype) {
  TensorInfo result = model.tensors()[tensor];
  model.refuse_unreadable(result.name);
  Subtensor subtensor{tensor,
                      slices.empty() ? std::vector<IndexRange>() : resolve_slices(result, slices)};
  if (!subtensor.ranges.empty()) check_sub_byte_slice(result, subtensor.ranges.back());
  std::ranges::transform(subtensor.ranges, result.shape.begin(), &IndexRange::count);
  if (dtype && device::is_cast_source(result.dtype)) result.dtype = *dtype;
  add(std::move(subtensor), std::move(result));
}

void Selection::add(Subtensor subtensor, TensorInfo result) {
  subtensors.push_back(std::move(subtensor));
  results.push_back(std::move(result));
}

std::uint64_t Selection::bytes() const {
  std::uint64_t total = 0;
  for (const TensorInfo& result : results) total += result.bytes();
  return total;
}

NameFilter::NameFilter(const ModelReader& model, const LoadOptions& options) : options_(options) {
  if (!options.names) return;
  std::vector<std::string_view> sorted;  // the model's names, once a glob needs them
  for (const std::string& name : *options.names) {
    // A tensor's own name stands for itself, even if it looks like a glob.
    if (model.find(name)) {
      exact_.insert(name);
      continue;
    }
    if (sorted.empty()) sorted = sorted_names(model);
    if (!matches_any_name(name, sorted)) {
      model.refuse_unstored(name);
      fail(ErrorKind::argument, "{}: no tensor matches {}; 'headrace inspect' lists them",
           model.name(), quote(name));
    }
    globs_.push_back(name);
  }
  std::ranges::sort(globs_, {}, literal_start);
}

bool NameFilter::accepts(const std::string& name) const {
  const bool named = !options_.names || exact_.contains(name) || matches_any_glob(globs_, name);
  return named && (!options_.filter || options_.filter(name));
}

Selection select_tensors(const ModelReader& model, const NameFilter& filter,
                         const LoadOptions& options, std::optional<DType> dtype,
                         const std::function<bool(const std::string&)>& leaves_out) {
  const auto scope = preparation_scope(options);
  for (const auto& [name, slices] : options.slices) model.index_of(name);
  Selection selection;
  const std::vector<std::size_t> tensors = candidates(model, options);
  selection.subtensors.reserve(tensors.size());
  selection.results.reserve(tensors.size());
  for (const std::size_t i : tensors) {
    check_cancelled_sometimes(i);
    const std::string& name = model.tensors()[i].name;
    if (!filter.accepts(name)) continue;
    if (leaves_out && model.fault_of(name) != nullptr && leaves_out(name)) continue;
    const auto sliced = options.slices.find(name);
    selection.add(model, i,
                  sliced == options.slices.end() ? std::span<const Slice>() : sliced->second,
                  dtype);
  }
  return selection;
}

void check_cast_target(std::optional<DType> dtype) {
  if (!dtype || device::is_cast_target(*dtype)) return;
  fail(ErrorKind::argument,
       "cannot convert to {}: the dtype must be F64, F32, F16, BF16, or an F8 type with a mantissa",
       to_string(*dtype));
}

}  // namespace headrace::model
