#include "matching.hpp"

#include <algorithm>
#include <iterator>
#include <set>
#include <tuple>

#include "convert.hpp"
#include "fail.hpp"
#include "name_hint.hpp"
#include "shared_memory.hpp"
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
    if (footprint.is_solid) add_solid(footprint);
    return views_.insert(view_of(target)).second;
  }

  bool covers(const Tensor& target, const Footprint& footprint) const {
    if (footprint.begin == footprint.end) return false;
    if (views_.contains(view_of(target))) return true;
    const int device = footprint.device.ordinal();
    const auto after = solid_.upper_bound({device, footprint.begin});
    if (after == solid_.begin()) return false;
    const auto& [start, end] = *std::prev(after);
    return start.first == device && end >= footprint.end;
  }

 private:
  // Merges the range with those that it overlaps or touches.
  void add_solid(const Footprint& footprint) {
    const int device = footprint.device.ordinal();
    std::uintptr_t begin = footprint.begin;
    std::uintptr_t end = footprint.end;
    auto after = solid_.upper_bound({device, end});
    while (after != solid_.begin()) {
      const auto last = std::prev(after);
      if (last->first.first != device || last->second < begin) break;
      begin = std::min(begin, last->first.second);
      end = std::max(end, last->second);
      solid_.erase(last);
    }
    solid_.emplace_hint(after, std::pair(device, begin), end);
  }

  using View = std::tuple<int, std::byte*, DType, Shape, std::vector<std::int64_t>>;
  static View view_of(const Tensor& target) {
    return {target.memory.device.ordinal(), target.memory.data + target.offset, target.dtype,
            target.shape, target.strides};
  }

  std::set<View> views_;
  // The end of each range that is filled without gaps, by its device and start. No two touch.
  std::map<std::pair<int, std::uintptr_t>, std::uintptr_t> solid_;
};

// Appends an assignment for every matched name whose target has memory, tied or not.
Matching match(const Model& model, const Targets& targets, const LoadOptions& options,
               std::vector<Assignment>& assignments) {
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
    const Footprint footprint = check_tensor(Direction::read, result.name, target);
    if (footprint.begin != footprint.end) assignments.push_back({all.parts[i], &target});
    // Tied targets must get equal tensors, so the first is enough to fill them.
    if (!filled.add(target, footprint)) continue;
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
  const std::string hint = prefix_hint(matching.unexpected, matching.missing);
  fail(ErrorKind::mismatch, "{}: does not match the targets: {}{}", model.name(), faults,
       hint.empty() ? "turn 'strict' off to load the rest" : hint);
}

// It is no error if there are no targets, or if the options select no name on either side.
void check_any_match(const Model& model, const Targets& targets, const Matching& matching) {
  if (!matching.by_device.empty() || targets.empty() ||
      (matching.missing.empty() && matching.unexpected.empty()))
    return;
  std::vector<std::string> names;
  names.reserve(targets.size());
  for (const auto& [name, target] : targets) names.push_back(name);
  const std::string hint = prefix_hint(matching.unexpected, names);
  fail(ErrorKind::mismatch,
       "{}: no tensor matches a target, so nothing would be loaded: {}{}the source offers {}; the "
       "targets are {}",
       model.name(), hint, hint.empty() ? "" : "; ",
       matching.unexpected.empty() ? "none" : format_names(matching.unexpected),
       format_names(names));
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
  std::vector<Assignment> assignments;
  Matching matching = match(model, targets, options, assignments);
  if (leeway == Leeway::any) check_any_match(model, targets, matching);
  if (leeway == Leeway::none) check_strictly(model, matching);
  if (leeway == Leeway::unexpected && !matching.missing.empty()) {
    fail(ErrorKind::mismatch, "{}: lacks {}", model.name(), format_names(matching.missing));
  }
  const Engine engine = engine_or_shared(options.engine);
  matching.compared_bytes = check_shared_memory(model, assignments, Runtime::of(engine));
  return matching;
}

}  // namespace headrace
