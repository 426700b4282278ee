// check_ranges: finding out, before any target is written, whether stored values fit narrower
// dtypes.
#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "device/overflow.hpp"
#include "model/jobs.hpp"
#include "model/tensor_read.hpp"

namespace headrace::model {
namespace {

constexpr std::uint64_t range_check_batch_bytes = 64 * MiB;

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
struct ValueBounds {
  long double below;
  long double above;
};

std::optional<ValueBounds> bounds_of(DType dtype) {
  if (device::is_cast_source(dtype))
    return ValueBounds{-device::overflow_limit(dtype), device::overflow_limit(dtype)};
  std::optional<ValueBounds> bounds;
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

// A TensorRead converts and checks floating-point values itself. Any others are scanned afterwards.
DType dtype_to_read(DType stored, DType target) {
  if (!device::is_cast_source(stored)) return stored;
  return device::is_cast_target(target) ? target : DType::f64;
}

bool all_within(const Tensor& tensor, std::uint64_t bytes, ValueBounds bounds) {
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

// Reads subtensors into scratch memory, a batch at a time, and checks them against one dtype.
class RangeChecker {
 public:
  RangeChecker(const ModelReader& model, DType target) : model_(model), target_(target) {}

  // A large subtensor is split along its first dimension. Its slices go in different batches,
  // because they may share a checksum's block.
  void add(Subtensor subtensor, TensorInfo result) {
    result.dtype = dtype_to_read(result.dtype, target_);
    if (result.bytes() <= range_check_batch_bytes) return append(subtensor, result);
    subtensor.expand_ranges(result.shape);
    const IndexRange rows = subtensor.ranges[0];
    const std::uint64_t max_rows =
        std::max<std::uint64_t>(1, range_check_batch_bytes / (result.bytes() / rows.count));
    for (std::uint64_t done = 0; done < rows.count; done += max_rows) {
      result.shape[0] = std::min(max_rows, rows.count - done);
      subtensor.ranges[0] = {rows.start + done * rows.step, result.shape[0], rows.step};
      append(subtensor, result);
      flush();
    }
  }

  void flush() {
    if (batch_.size() == 0) return;
    const Selection batch = std::exchange(batch_, {});
    bytes_ = 0;
    device::Device& host = model_.runtime().pipeline(DeviceId()).device();
    const auto scratch = allocate_tensors(batch.results, nullptr, host).tensors;
    const LoadOptions options;
    engine::ReportBuilder report_builder;
    TensorRead read({model_, options, report_builder}, batch, {});
    read.start(scratch);
    read.wait();
    for (std::size_t i = 0; i < scratch.size(); ++i) {
      if (scratch[i].dtype != target_ &&
          !all_within(scratch[i], batch.results[i].bytes(), *bounds_of(target_))) {
        fail_overflow(model_, model_.tensors()[batch.subtensors[i].tensor], target_);
      }
    }
  }

 private:
  void append(const Subtensor& subtensor, const TensorInfo& result) {
    batch_.add(subtensor, result);
    bytes_ += result.bytes();
    if (bytes_ >= range_check_batch_bytes) flush();
  }

  const ModelReader& model_;
  const DType target_;
  Selection batch_;
  std::uint64_t bytes_ = 0;
};

}  // namespace

void check_ranges(const ModelReader& model, std::span<const std::pair<std::string, DType>> dtypes,
                  const LoadOptions& options) {
  std::map<DType, std::set<std::size_t>> narrowed;
  for (const auto& [name, dtype] : dtypes) {
    const auto tensor = model.find(name);
    if (tensor && is_narrowing(model.tensors()[*tensor].dtype, dtype))
      narrowed[dtype].insert(*tensor);
  }
  if (narrowed.empty()) return;
  const auto scope = preparation_scope(options);
  const Selection all = select_tensors(model, NameFilter(model, options), options, std::nullopt);
  for (const auto& [dtype, tensors] : narrowed) {
    RangeChecker checker(model, dtype);
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (tensors.contains(all.subtensors[i].tensor))
        checker.add(all.subtensors[i], all.results[i]);
    }
    checker.flush();
  }
}

}  // namespace headrace::model
