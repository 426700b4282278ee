// check_shared_memory: checking targets that share memory: tied weights, or a fused tensor and
// views of it.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <ranges>
#include <tuple>
#include <unordered_set>

#include "engine/strides.hpp"
#include "model/matching.hpp"
#include "model/tensor_read.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::model {
namespace {

// The tensors are compared in windows of the targets' addresses, of about this size.
constexpr std::uint64_t window_bytes = 8 * MiB;

// One dimension of a target, with its stride made positive.
struct TargetAxis {
  std::uint64_t stride = 0;
  std::uint64_t count = 0;
  std::size_t dimension = 0;
  bool is_reversed = false;

  bool operator==(const TargetAxis&) const = default;
};

// The bytes that a target occupies.
struct TargetLayout {
  explicit TargetLayout(const Assignment& assigned) : assignment(&assigned) {
    const Tensor& tensor = target();
    const Shape shape = engine::addressable_shape(tensor.shape, tensor.dtype);
    width = bit_width(engine::addressable_dtype(tensor.dtype)) / 8;
    const auto strides =
        tensor.strides.empty() ? engine::dense_strides(shape, width) : tensor.strides;
    for (std::size_t d = 0; d < shape.size(); ++d) {
      if (shape[d] > 1)
        axes.push_back(
            {static_cast<std::uint64_t>(std::abs(strides[d])), shape[d], d, strides[d] < 0});
    }
    std::ranges::sort(axes, std::greater(), &TargetAxis::stride);
    memory = engine::check_tensor(Direction::read, "", tensor);
  }

  const Tensor& target() const { return *assignment->target; }

  // A row is what one index of the outermost axis selects. A sub-byte target is one row.
  bool has_rows() const { return !axes.empty() && bit_width(target().dtype) >= 8; }
  std::uint64_t row_stride() const {
    return has_rows() ? axes[0].stride : memory.end - memory.begin;
  }

  bool contains(std::uintptr_t address) const {
    if (address < memory.begin) return false;
    std::uint64_t rest = address - memory.begin;
    for (const TargetAxis& axis : axes)
      rest -= std::min(rest / axis.stride, axis.count - 1) * axis.stride;
    return rest < width;
  }

  const Assignment* assignment;
  engine::Footprint memory;
  std::uint64_t width = 0;
  std::vector<TargetAxis> axes;  // the largest stride first
};

using TargetGroup = std::vector<const TargetLayout*>;
using Interval = std::pair<std::uint64_t, std::uint64_t>;

// Splits a group into those of two or more whose intervals overlap, each sorted by interval.
std::vector<TargetGroup> overlapping(TargetGroup all,
                                     const std::function<Interval(const TargetLayout*)>& interval) {
  std::ranges::stable_sort(all, {}, interval);
  std::vector<TargetGroup> groups;
  for (auto first = all.begin(); first != all.end();) {
    std::uint64_t reached = interval(*first).second;
    auto end = first + 1;
    for (; end != all.end() && interval(*end).first < reached; ++end)
      reached = std::max(reached, interval(*end).second);
    if (end - first > 1) groups.emplace_back(first, end);
    first = end;
  }
  return groups;
}

Interval addresses_of(const TargetLayout* layout) {
  return {layout->memory.begin, layout->memory.end};
}

// Columns of one matrix span the same addresses, yet share no byte. Their addresses modulo a common
// stride show that without a read. This appends the groups that no stride below `limit` separates.
void split_interleaved(TargetGroup group, std::uint64_t limit, std::vector<TargetGroup>& groups) {
  std::uint64_t period = 0;
  std::uintptr_t base = UINTPTR_MAX;
  for (const TargetLayout* layout : group) {
    const auto axis = std::ranges::find_if(
        layout->axes, [&](const TargetAxis& each) { return each.stride < limit; });
    if (axis != layout->axes.end()) period = std::gcd(period, axis->stride);
    base = std::min(base, layout->memory.begin);
  }
  if (period == 0) return groups.push_back(std::move(group));
  const auto within_period = [&](const TargetLayout* layout) {
    const std::uint64_t begin = (layout->memory.begin - base) % period;
    std::uint64_t end = begin + layout->width;
    for (const TargetAxis& axis : layout->axes) {
      if (axis.stride % period != 0) end += (axis.count - 1) * axis.stride;
    }
    return Interval(begin, end);
  };
  if (std::ranges::any_of(group, [&](auto* each) { return within_period(each).second > period; }))
    return split_interleaved(std::move(group), period, groups);
  for (TargetGroup& each : overlapping(std::move(group), within_period))
    split_interleaved(std::move(each), period, groups);
}

// A tensor's checksums. Empty if it has none, or is stored in several tiles.
std::span<const std::uint32_t> sums_of(const ModelReader& model, std::size_t tensor) {
  const auto places = model.places(tensor);
  if (places.size() != 1 || !places[0].shard().checksums) return {};
  const Shard& shard = places[0].shard();
  const Shard::Entry& entry = shard.entries[places[0].entry];
  return std::span(shard.checksums->sums)
      .subspan(entry.first_sum, shard.checksums->blocks_in(entry.extent.size));
}

// Whether two tensors of one shape and dtype are stored as the very same bytes.
bool share_storage(const ModelReader& model, std::size_t one, std::size_t other) {
  const ModelReader::Place& a = model.places(one)[0];
  const ModelReader::Place& b = model.places(other)[0];
  if (a.file != b.file || a.box != nullptr || b.box != nullptr) return false;
  const Shard::Entry& first = a.shard().entries[a.entry];
  const Shard::Entry& second = b.shard().entries[b.entry];
  return first.extent.offset == second.extent.offset && first.strides == second.strides;
}

// Whether two targets are the same view, and get the same slice of tensors that share their storage
// or have equal checksums.
bool is_known_equal(const ModelReader& model, const TargetLayout& a, const TargetLayout& b) {
  const auto facts = [&](const TargetLayout& each) {
    const TensorInfo& stored = model.tensors()[each.assignment->subtensor.tensor];
    return std::tie(each.memory.begin, each.axes, each.target().dtype, stored.dtype, stored.shape);
  };
  const Subtensor& first = a.assignment->subtensor;
  const Subtensor& second = b.assignment->subtensor;
  if (facts(a) != facts(b) || first.ranges != second.ranges) return false;
  if (share_storage(model, first.tensor, second.tensor)) return true;
  const auto sums = sums_of(model, first.tensor);
  return !sums.empty() && std::ranges::equal(sums, sums_of(model, second.tensor));
}

// The rows of a target that reach into one window.
struct WindowRows {
  const TargetLayout* layout = nullptr;
  const TargetGroup* group = nullptr;
  Interval window;
  std::uintptr_t begin = 0;
  std::vector<TargetAxis> axes;
  std::uint64_t offset = 0;  // in the buffer, which holds their bytes in the order of addresses
};

// Reads rows in batches, and writes them to a copy of their window, where they must not conflict.
class TieComparison {
 public:
  explicit TieComparison(const ModelReader& model) : model_(model) {}

  // The group must last until `finish`.
  void add(const TargetGroup& group) {
    std::uint64_t size = window_bytes;
    std::uintptr_t end = 0;
    for (const TargetLayout* layout : group) {
      size = std::max(size, layout->row_stride());
      end = std::max(end, layout->memory.end);
    }
    TargetGroup waiting = group;
    std::ranges::sort(waiting, std::greater(), addresses_of);
    TargetGroup active;
    for (std::uintptr_t at = waiting.back()->memory.begin; at < end; at += size) {
      for (; !waiting.empty() && waiting.back()->memory.begin < at + size; waiting.pop_back())
        active.push_back(waiting.back());
      std::erase_if(active, [&](const TargetLayout* layout) { return layout->memory.end <= at; });
      if (active.size() < 2) continue;
      for (const TargetLayout* layout : active)
        add_rows(*layout, group, {at, std::min(end, at + size)});
    }
  }

  std::uint64_t finish() {
    compare_batch();
    return report_builder_.report().storage_bytes;
  }

 private:
  void add_rows(const TargetLayout& layout, const TargetGroup& group, Interval window) {
    Subtensor subtensor = layout.assignment->subtensor;
    // One read may take each tensor only once.
    if (batch_bytes_ >= window_bytes || batch_tensors_.contains(subtensor.tensor)) compare_batch();
    WindowRows rows{&layout, &group, window, layout.memory.begin, layout.axes, batch_bytes_};
    TensorInfo result{model_.tensors()[subtensor.tensor].name, layout.target().dtype,
                      layout.target().shape};
    if (layout.has_rows()) {
      TargetAxis& outer = rows.axes[0];
      const std::uint64_t first = (std::max(window.first, rows.begin) - rows.begin) / outer.stride;
      const std::uint64_t end =
          std::min(outer.count, (window.second - 1 - rows.begin) / outer.stride + 1);
      subtensor.expand_ranges(result.shape);
      IndexRange& range = subtensor.ranges[outer.dimension];
      range.start += (outer.is_reversed ? outer.count - end : first) * range.step;
      result.shape[outer.dimension] = range.count = outer.count = end - first;
      rows.begin += first * outer.stride;
    }
    batch_bytes_ += align_up(result.bytes(), alignof(std::max_align_t));
    batch_tensors_.insert(subtensor.tensor);
    batch_.push_back(std::move(rows));
    selection_.add(std::move(subtensor), std::move(result));
  }

  // Where the rows go in the buffer: dense, with the target's order of dimensions.
  Tensor buffer_for(const WindowRows& rows, const TensorInfo& result) {
    const std::size_t rank = engine::addressable_shape(result.shape, result.dtype).size();
    Tensor tensor{result.dtype,
                  result.shape,
                  {buffer_.data() + rows.offset, result.bytes()},
                  std::vector<std::int64_t>(rank)};
    std::uint64_t stride = rows.layout->width;
    for (const auto& axis : std::views::reverse(rows.axes)) {
      tensor.strides[axis.dimension] =
          static_cast<std::int64_t>(stride) * (axis.is_reversed ? -1 : 1);
      if (axis.is_reversed) tensor.offset += (axis.count - 1) * stride;
      stride *= axis.count;
    }
    return tensor;
  }

  void compare_batch() {
    if (batch_.empty()) return;
    if (buffer_.size() < batch_bytes_) buffer_.resize(batch_bytes_);
    std::vector<Tensor> targets;
    targets.reserve(batch_.size());
    for (std::size_t i = 0; i < batch_.size(); ++i)
      targets.push_back(buffer_for(batch_[i], selection_.results[i]));
    const LoadOptions options;
    TensorRead read({model_, options, report_builder_}, std::exchange(selection_, {}), {});
    read.start(std::move(targets));
    read.wait();
    for (const WindowRows& rows : batch_) {
      if (rows.group != group_ || rows.window != window_) {
        std::tie(group_, window_) = std::tie(rows.group, rows.window);
        values_.resize(window_.second - window_.first);
        is_written_.assign(values_.size(), 0);
      }
      std::span axes = rows.axes;
      std::uint64_t run = rows.layout->width;
      for (; !axes.empty() && axes.back().stride == run; axes = axes.first(axes.size() - 1))
        run *= axes.back().count;
      const std::byte* source = buffer_.data() + rows.offset;
      write_runs(*rows.layout, axes, run, rows.begin, source);
    }
    batch_.clear();
    batch_tensors_.clear();
    batch_bytes_ = 0;
    check_cancelled();
  }

  // Writes a run of bytes at each address that the axes reach, and advances `source` past them.
  void write_runs(const TargetLayout& layout, std::span<const TargetAxis> axes, std::uint64_t run,
                  std::uintptr_t address, const std::byte*& source) {
    if (!axes.empty()) {
      for (std::uint64_t i = 0; i < axes[0].count; ++i)
        write_runs(layout, axes.subspan(1), run, address + i * axes[0].stride, source);
      return;
    }
    const std::uintptr_t begin = std::max(address, window_.first);
    const std::uintptr_t end = std::min(address + run, window_.second);
    if (begin < end) write(layout, begin, {source + (begin - address), end - begin});
    source += run;
  }

  void write(const TargetLayout& layout, std::uintptr_t address, std::span<const std::byte> bytes) {
    std::byte* values = &values_[address - window_.first];
    std::uint8_t* is_written = &is_written_[address - window_.first];
    if (std::memcmp(values, bytes.data(), bytes.size()) != 0) {
      if (std::memchr(is_written, 1, bytes.size()) != nullptr) {
        for (std::size_t i = 0; i < bytes.size(); ++i) {
          if (is_written[i] != 0 && values[i] != bytes[i]) fail_conflict(layout, address + i);
        }
      }
      std::memcpy(values, bytes.data(), bytes.size());
    }
    std::memset(is_written, 1, bytes.size());
  }

  [[noreturn]] void fail_conflict(const TargetLayout& layout, std::uintptr_t address) const {
    std::vector<std::string> names;
    for (const TargetLayout* each : *group_) {
      if (each == &layout || each->contains(address))
        names.push_back(model_.tensors()[each->assignment->subtensor.tensor].name);
    }
    fail(
        ErrorKind::mismatch,
        "{}: the targets {} are tied, as they share memory, but their stored tensors differ; untie "
        "the targets, or load only one of the names",
        model_.name(), format_names(names));
  }

  const ModelReader& model_;
  engine::ReportBuilder report_builder_;

  std::vector<WindowRows> batch_;
  Selection selection_;  // an item for each element of batch_
  std::unordered_set<std::size_t> batch_tensors_;
  std::uint64_t batch_bytes_ = 0;
  std::vector<std::byte> buffer_;

  // The window that is being written.
  const TargetGroup* group_ = nullptr;
  Interval window_;
  std::vector<std::byte> values_;
  std::vector<std::uint8_t> is_written_;
};

}  // namespace

std::uint64_t check_shared_memory(const ModelReader& model,
                                  std::span<const Assignment> assignments) {
  std::vector<TargetLayout> layouts(assignments.begin(), assignments.end());
  std::map<int, TargetGroup> by_device;
  for (const TargetLayout& layout : layouts)
    by_device[layout.memory.device.ordinal()].push_back(&layout);
  std::vector<TargetGroup> groups;
  for (const auto& [ordinal, all] : by_device) {
    for (TargetGroup& group : overlapping(all, addresses_of))
      split_interleaved(std::move(group), UINT64_MAX, groups);
  }
  for (TargetGroup& group : groups) {
    const auto equal =
        std::ranges::unique(group, [&](auto* a, auto* b) { return is_known_equal(model, *a, *b); });
    group.erase(equal.begin(), equal.end());
  }
  std::erase_if(groups, [](const TargetGroup& group) { return group.size() < 2; });
  if (groups.empty()) return 0;
  TieComparison comparison(model);
  for (const TargetGroup& group : groups) comparison.add(group);
  return comparison.finish();
}

}  // namespace headrace::model
