#include "range_check.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "allocation.hpp"
#include "fill.hpp"
#include "overflow.hpp"

namespace headrace {
namespace {

constexpr std::uint64_t batch_bytes = 64 * MiB;

// Calls `visit` with a zero of the dtype's C++ type, and returns false for any but an integer.
bool visit_integer(DType dtype, auto visit) {
  const auto is = [&](DType candidate, auto zero) {
    if (dtype == candidate) visit(zero);
    return dtype == candidate;
  };
  return is(DType::i8, std::int8_t{}) || is(DType::u8, std::uint8_t{}) ||
         is(DType::i16, std::int16_t{}) || is(DType::u16, std::uint16_t{}) ||
         is(DType::i32, std::int32_t{}) || is(DType::u32, std::uint32_t{}) ||
         is(DType::i64, std::int64_t{}) || is(DType::u64, std::uint64_t{});
}

// A dtype holds the values strictly between these. A long double holds any 64-bit integer exactly.
struct Bounds {
  long double below;
  long double above;
};

std::optional<Bounds> bounds_of(DType dtype) {
  if (is_cast_source(dtype)) return Bounds{-overflow_limit(dtype), overflow_limit(dtype)};
  std::optional<Bounds> bounds;
  visit_integer(dtype, [&]<class T>(T) {
    bounds = {std::numeric_limits<T>::min() - 1.0L, std::numeric_limits<T>::max() + 1.0L};
  });
  return bounds;
}

bool is_narrowing(DType from, DType to) {
  const auto stored = bounds_of(from);
  const auto target = bounds_of(to);
  return stored && target && (stored->below < target->below || stored->above > target->above);
}

// A Fill converts and checks floating-point values itself. Any others are scanned afterwards.
DType dtype_to_read(DType stored, DType target) {
  if (!is_cast_source(stored)) return stored;
  return is_cast_target(target) ? target : DType::f64;
}

bool all_within(const Tensor& tensor, std::uint64_t bytes, Bounds bounds) {
  bool fits = true;
  const auto scan = [&]<class T>(T) {
    const std::span values(reinterpret_cast<const T*>(tensor.memory.data + tensor.offset),
                           bytes / sizeof(T));
    fits = std::ranges::all_of(
        values, [&](long double value) { return bounds.below < value && value < bounds.above; });
  };
  if (!visit_integer(tensor.dtype, scan)) scan(0.0);
  return fits;
}

// Reads parts into scratch memory, a batch at a time, and checks them against one dtype.
class RangeChecker {
 public:
  RangeChecker(const Model& model, Runtime& runtime, DType target)
      : model_(model), pipeline_(runtime.pipeline(DeviceId())), target_(target) {}

  // A large part is cut along its first dimension. Its cuts go in different batches, because they
  // may share a checksum's block.
  void add(Part part, TensorInfo result) {
    result.dtype = dtype_to_read(result.dtype, target_);
    if (result.bytes() <= batch_bytes) return append(part, result);
    if (part.ranges.empty()) {
      for (const std::uint64_t size : result.shape) part.ranges.push_back({0, size});
    }
    const Range rows = part.ranges[0];
    const std::uint64_t most =
        std::max<std::uint64_t>(1, batch_bytes / (result.bytes() / rows.count));
    for (std::uint64_t done = 0; done < rows.count; done += most) {
      result.shape[0] = std::min(most, rows.count - done);
      part.ranges[0] = {rows.start + done * rows.step, result.shape[0], rows.step};
      append(part, result);
      flush();
    }
  }

  void flush() {
    if (batch_.parts.empty()) return;
    const Selection batch = std::exchange(batch_, {});
    bytes_ = 0;
    const auto scratch = allocate_tensors(batch.results, nullptr, pipeline_.device()).tensors;
    const LoadOptions options;
    Tally tally;
    Fill fill({model_, options, tally}, pipeline_, batch, nullptr);
    fill.start(scratch, model_.poll());
    fill.wait(model_.poll());
    for (std::size_t i = 0; i < scratch.size(); ++i) {
      if (scratch[i].dtype != target_ &&
          !all_within(scratch[i], batch.results[i].bytes(), *bounds_of(target_))) {
        fail_overflow(model_, model_.tensors()[batch.parts[i].tensor], target_);
      }
    }
  }

 private:
  void append(const Part& part, const TensorInfo& result) {
    batch_.parts.push_back(part);
    batch_.results.push_back(result);
    bytes_ += result.bytes();
    if (bytes_ >= batch_bytes) flush();
  }

  const Model& model_;
  Pipeline& pipeline_;
  const DType target_;
  Selection batch_;
  std::uint64_t bytes_ = 0;
};

}  // namespace

void check_ranges(const Model& model, std::span<const std::pair<std::string, DType>> dtypes,
                  Runtime& runtime, const LoadOptions& options) {
  std::map<DType, std::set<std::size_t>> narrowed;
  for (const auto& [name, dtype] : dtypes) {
    const auto tensor = model.find(name);
    if (tensor && is_narrowing(model.tensors()[*tensor].dtype, dtype))
      narrowed[dtype].insert(*tensor);
  }
  if (narrowed.empty()) return;
  const Selection all = select(model, NameFilter(model, options), options, std::nullopt);
  for (const auto& [dtype, tensors] : narrowed) {
    RangeChecker checker(model, runtime, dtype);
    for (std::size_t i = 0; i < all.parts.size(); ++i) {
      if (tensors.contains(all.parts[i].tensor)) checker.add(all.parts[i], all.results[i]);
    }
    checker.flush();
  }
}

}  // namespace headrace
