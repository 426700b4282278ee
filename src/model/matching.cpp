#include "model/matching.hpp"

#include <algorithm>
#include <iterator>
#include <set>
#include <tuple>
#include <unordered_map>

#include "device/convert.hpp"
#include "engine/strides.hpp"
#include "format/gguf/gguf.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::model {
namespace {

using Targets = std::map<std::string, Tensor>;

// The memory that a job will fill, which tells tied targets from missing ones.
class FilledMemory {
 public:
  /// Returns false if the very same view is already there.
  bool add(const Tensor& target, const engine::Footprint& footprint) {
    if (footprint.begin == footprint.end) return true;
    if (footprint.is_contiguous) add_contiguous(footprint);
    return views_.insert(view_of(target)).second;
  }

  bool covers(const Tensor& target, const engine::Footprint& footprint) const {
    if (footprint.begin == footprint.end) return false;
    if (views_.contains(view_of(target))) return true;
    const int device = footprint.device.ordinal();
    const auto after = contiguous_.upper_bound({device, footprint.begin});
    if (after == contiguous_.begin()) return false;
    const auto& [start, end] = *std::prev(after);
    return start.first == device && end >= footprint.end;
  }

 private:
  // Merges the range with those that it overlaps or touches.
  void add_contiguous(const engine::Footprint& footprint) {
    const int device = footprint.device.ordinal();
    std::uintptr_t begin = footprint.begin;
    std::uintptr_t end = footprint.end;
    auto after = contiguous_.upper_bound({device, end});
    while (after != contiguous_.begin()) {
      const auto last = std::prev(after);
      if (last->first.first != device || last->second < begin) break;
      begin = std::min(begin, last->first.second);
      end = std::max(end, last->second);
      contiguous_.erase(last);
    }
    contiguous_.emplace_hint(after, std::pair(device, begin), end);
  }

  using View = std::tuple<int, std::byte*, DType, Shape, std::vector<std::int64_t>>;
  static View view_of(const Tensor& target) {
    return {target.memory.device.ordinal(), target.memory.data + target.offset, target.dtype,
            target.shape, target.strides};
  }

  std::set<View> views_;
  // The end of each range that is filled without gaps, by its device and start. No two touch.
  std::map<std::pair<int, std::uintptr_t>, std::uintptr_t> contiguous_;
};

// Appends an assignment for every matched name whose target has memory, tied or not.
Matching match_names(const ModelReader& model, const Targets& targets, const LoadOptions& options,
                     std::vector<Assignment>& assignments) {
  const NameFilter filter(model, options);
  Matching matching;
  Selection all =
      select_tensors(model, filter, options, std::nullopt, [&](const std::string& name) {
        if (targets.contains(name)) return false;
        matching.unexpected.push_back(name);
        return true;
      });
  FilledMemory filled;
  for (std::size_t i = 0; i < all.size(); ++i) {
    check_cancelled_sometimes(i);
    TensorInfo& result = all.results[i];
    const auto found = targets.find(result.name);
    if (found == targets.end()) {
      matching.unexpected.push_back(result.name);
      continue;
    }
    const Tensor& target = found->second;
    check_fit(model, result, target);
    const engine::Footprint footprint = engine::check_tensor(Direction::read, result.name, target);
    if (footprint.begin != footprint.end) assignments.push_back({all.subtensors[i], &target});
    // Tied targets must get equal tensors, so the first is enough to fill them.
    if (!filled.add(target, footprint)) continue;
    result.dtype = target.dtype;
    DeviceTargets& on_device = matching.by_device[target.memory.device.ordinal()];
    on_device.device = target.memory.device;
    on_device.selection.add(std::move(all.subtensors[i]), std::move(result));
    on_device.targets.push_back(target);
  }
  for (const auto& [name, target] : targets) {
    if (model.find(name) || !filter.accepts(name) ||
        filled.covers(target, engine::check_tensor(Direction::read, name, target)))
      continue;
    matching.missing.push_back(name);
  }
  std::ranges::sort(matching.unexpected);
  return matching;
}

// The name, and what is left of it after each of its first few separators. The longest is first.
std::vector<std::string_view> suffixes_of(std::string_view name) {
  constexpr std::size_t max_suffixes = 8;
  std::vector<std::string_view> suffixes{name};
  while (suffixes.size() < max_suffixes) {
    const std::size_t separator = name.find_first_of("./");
    if (separator == std::string_view::npos || separator + 1 == name.size()) break;
    name.remove_prefix(separator + 1);
    suffixes.push_back(name);
  }
  return suffixes;
}

std::string_view prefix_before(std::string_view suffix, std::string_view name) {
  return name.substr(0, name.size() - suffix.size());
}

// For an error message: says how the prefixes differ, if names of the source and of the targets
// agree but for a prefix such as "model." or "module.". Otherwise the result is empty.
std::string prefix_hint(std::span<const std::string> stored, std::span<const std::string> targets) {
  std::unordered_map<std::string_view, std::string_view> target_prefixes;  // by suffix
  for (const std::string& name : targets) {
    for (const std::string_view suffix : suffixes_of(name))
      target_prefixes.emplace(suffix, prefix_before(suffix, name));
  }
  // Each stored name votes for the prefixes that leave it the longest suffix of a target's name.
  std::map<std::pair<std::string_view, std::string_view>, std::size_t> votes;
  for (const std::string& name : stored) {
    for (const std::string_view suffix : suffixes_of(name)) {
      const auto found = target_prefixes.find(suffix);
      if (found == target_prefixes.end()) continue;
      ++votes[{prefix_before(suffix, name), found->second}];
      break;
    }
  }
  if (votes.empty()) return {};
  const auto [in_source, in_targets] =
      std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
  if (in_source == in_targets) return {};
  if (in_targets.empty())
    return fmt::format("the source's names have the extra prefix {}", quote(in_source));
  if (in_source.empty())
    return fmt::format("the targets' names have the extra prefix {}", quote(in_targets));
  return fmt::format("the source's names have the prefix {} where the targets' have {}",
                     quote(in_source), quote(in_targets));
}

// Null if the model's metadata lacks the key.
const std::string* metadata_value(const ModelReader& model, const std::string& key) {
  const std::optional<Metadata>& metadata = model.metadata();
  return metadata && metadata->contains(key) ? &metadata->at(key) : nullptr;
}

// For an error message: names a missing target that was saved as an alias of a stored tensor, which
// save_model records in the metadata. The result is empty if there is none.
std::string tie_hint(const ModelReader& model, std::span<const std::string> missing) {
  for (const std::string& name : missing) {
    const std::string* const alias = metadata_value(model, name);
    if (alias == nullptr || !model.find(*alias)) continue;
    return fmt::format("{} was saved tied to {}; tie them again, as to_empty() unties weights",
                       quote(name), quote(*alias));
  }
  return {};
}

void check_strictly(const ModelReader& model, const Matching& matching) {
  std::string faults;
  if (!matching.missing.empty())
    faults += fmt::format("missing from it: {}; ", format_names(matching.missing));
  if (!matching.unexpected.empty())
    faults += fmt::format("unexpected in it: {}; ", format_names(matching.unexpected));
  if (faults.empty()) return;
  std::string hint = prefix_hint(matching.unexpected, matching.missing);
  if (hint.empty()) hint = tie_hint(model, matching.missing);
  if (hint.empty())
    hint = matching.by_device.empty() ? "no name matches" : "turn 'strict' off to load the rest";
  fail(ErrorKind::mismatch, "{}: does not match the targets: {}{}", model.name(), faults, hint);
}

// It is no error if there are no targets, or if the options select no name on either side.
void check_any_match(const ModelReader& model, const Targets& targets, const Matching& matching) {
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

void check_fit(const ModelReader& model, const TensorInfo& selected, const Tensor& target) {
  if (selected.dtype == DType::u8 && target.dtype != DType::u8) {
    const std::string key = std::string(format::gguf::tensor_type_prefix) + selected.name;
    if (const std::string* const type = metadata_value(model, key)) {
      fail(ErrorKind::mismatch,
           "{}: tensor {} is quantized as {}, and Headrace does not dequantize; load its raw "
           "blocks as U8, or use an unquantized file",
           model.name(), quote(selected.name), quote(*type));
    }
  }
  if (selected.shape != target.shape) {
    fail(ErrorKind::mismatch, "{}: tensor {} has shape {}, but its target has {}", model.name(),
         quote(selected.name), format_shape(selected.shape), format_shape(target.shape));
  }
  if (selected.dtype != target.dtype &&
      !(device::is_cast_source(selected.dtype) && device::is_cast_target(target.dtype))) {
    fail(ErrorKind::mismatch,
         "{}: tensor {} is {}, but its target is {}; only floating-point types are converted",
         model.name(), quote(selected.name), to_string(selected.dtype), to_string(target.dtype));
  }
}

Matching match_targets(const ModelReader& model, const Targets& targets, const LoadOptions& options,
                       AllowedMismatch allowed) {
  const auto scope = preparation_scope(options);
  std::vector<Assignment> assignments;
  Matching matching = match_names(model, targets, options, assignments);
  // Targets that the options leave out are not missing, so `check_strictly` would not see them.
  if (allowed == AllowedMismatch::any ||
      (allowed == AllowedMismatch::none && matching.missing.empty()))
    check_any_match(model, targets, matching);
  if (allowed == AllowedMismatch::none) check_strictly(model, matching);
  if (allowed == AllowedMismatch::unexpected && !matching.missing.empty()) {
    fail(ErrorKind::mismatch, "{}: lacks {}", model.name(), format_names(matching.missing));
  }
  matching.compared_bytes = check_shared_memory(model, assignments);
  return matching;
}

}  // namespace headrace::model
