#include "matching.hpp"

#include <algorithm>
#include <set>
#include <tuple>

#include "convert.hpp"
#include "fail.hpp"
#include "strides.hpp"
#include "text.hpp"

namespace headrace {
namespace {

using Targets = std::map<std::string, Tensor>;

// The memory that a job will fill, which tells tied targets from missing ones.
class FilledMemory {
 public:
  /// False if the very same view is already there.
  bool add(const Tensor& target, const Footprint& footprint) {
    if (footprint.begin == footprint.end) return true;
    if (footprint.is_solid)
      solid_.emplace(footprint.device.ordinal(), footprint.begin, footprint.end);
    return views_.insert(view_of(target)).second;
  }

  bool covers(const Tensor& target, const Footprint& footprint) const {
    if (footprint.begin == footprint.end) return false;
    if (views_.contains(view_of(target))) return true;
    std::uintptr_t reached = footprint.begin;
    for (const auto& [device, begin, end] : solid_) {
      if (device == footprint.device.ordinal() && begin <= reached)
        reached = std::max(reached, end);
    }
    return reached >= footprint.end;
  }

 private:
  using View = std::tuple<int, std::byte*, DType, Shape, std::vector<std::int64_t>>;
  static View view_of(const Tensor& target) {
    return {target.memory.device.ordinal(), target.memory.data + target.offset, target.dtype,
            target.shape, target.strides};
  }

  std::set<View> views_;
  std::set<std::tuple<int, std::uintptr_t, std::uintptr_t>> solid_;
};

Matching match(const Model& model, const Targets& targets, const LoadOptions& options) {
  const NameFilter filter(model, options);
  Selection all = select(model, filter, options, std::nullopt);
  Matching matching;
  FilledMemory filled;
  for (std::size_t i = 0; i < all.parts.size(); ++i) {
    poll_sometimes(model.poll(), i);
    TensorInfo& result = all.results[i];
    const auto found = targets.find(result.name);
    if (found == targets.end()) {
      matching.unexpected.push_back(result.name);
      continue;
    }
    const Tensor& target = found->second;
    check_fit(model, result, target);
    // Of tied targets that the source has under several names, only the first is read.
    if (!filled.add(target, check_tensor(Direction::read, result.name, target))) continue;
    result.dtype = target.dtype;
    Share& share = matching.by_device[target.memory.device.ordinal()];
    share.device = target.memory.device;
    share.selection.parts.push_back(std::move(all.parts[i]));
    share.selection.results.push_back(std::move(result));
    share.targets.push_back(target);
  }
  for (const auto& [name, target] : targets) {
    if (model.find(name) || !filter.accepts(name) ||
        filled.covers(target, check_tensor(Direction::read, name, target)))
      continue;
    matching.missing.push_back(name);
  }
  std::ranges::sort(matching.unexpected);
  return matching;
}

void check_strictly(const Model& model, const Matching& matching) {
  std::string faults;
  if (!matching.missing.empty())
    faults += fmt::format("missing from it: {}; ", format_names(matching.missing));
  if (!matching.unexpected.empty())
    faults += fmt::format("unexpected in it: {}; ", format_names(matching.unexpected));
  if (faults.empty()) return;
  fail(ErrorKind::mismatch, "{}: does not match the targets: {}turn 'strict' off to load the rest",
       model.name(), faults);
}

}  // namespace

void check_fit(const Model& model, const TensorInfo& part, const Tensor& target) {
  if (part.shape != target.shape) {
    fail(ErrorKind::mismatch, "{}: tensor {} has shape {}, but its target has {}", model.name(),
         quote(part.name), format_shape(part.shape), format_shape(target.shape));
  }
  if (part.dtype != target.dtype && !(is_cast_source(part.dtype) && is_cast_target(target.dtype))) {
    fail(ErrorKind::mismatch,
         "{}: tensor {} is {}, but its target is {}; only floating-point types are converted",
         model.name(), quote(part.name), to_string(part.dtype), to_string(target.dtype));
  }
}

Matching match_targets(const Model& model, const Targets& targets, const LoadOptions& options,
                       Leeway leeway) {
  Matching matching = match(model, targets, options);
  if (leeway == Leeway::none) check_strictly(model, matching);
  if (leeway == Leeway::unexpected && !matching.missing.empty()) {
    fail(ErrorKind::mismatch, "{}: lacks {}", model.name(), format_names(matching.missing));
  }
  return matching;
}

}  // namespace headrace
