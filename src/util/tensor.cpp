#include <array>

#include "headrace/dtype.hpp"
#include "headrace/tensor.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace {
namespace {

struct Row {
  std::string_view name;
  unsigned bits;
};

// In the order of the enumeration.
constexpr std::array<Row, static_cast<std::size_t>(DType::c64) + 1> rows{{
    {"BOOL", 8},        {"U8", 8},      {"I8", 8},      {"U16", 16},    {"I16", 16},
    {"U32", 32},        {"I32", 32},    {"U64", 64},    {"I64", 64},    {"F4", 4},
    {"F6_E2M3", 6},     {"F6_E3M2", 6}, {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}, {"F16", 16},    {"BF16", 16},   {"F32", 32},
    {"F64", 64},        {"C64", 64},
}};

}  // namespace

std::string_view to_string(DType dtype) { return rows.at(static_cast<std::size_t>(dtype)).name; }

unsigned bit_width(DType dtype) { return rows.at(static_cast<std::size_t>(dtype)).bits; }

std::optional<DType> find_dtype(std::string_view name) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (rows.at(i).name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

DeviceId DeviceId::cuda(int ordinal) {
  if (ordinal < 0) fail(ErrorKind::argument, "a GPU's number cannot be {}", ordinal);
  DeviceId device;
  device.ordinal_ = ordinal;
  return device;
}

std::string to_string(DeviceId device) {
  return device.is_host() ? "cpu" : "cuda:" + std::to_string(device.ordinal());
}

Region Region::subrange(std::uint64_t offset, std::uint64_t length) const {
  if (offset > size || length > size - offset) {
    fail(ErrorKind::argument, "{} bytes at offset {} do not fit in a region of {} bytes", length,
         offset, size);
  }
  return {data + offset, length, device, owner};
}

std::uint64_t TensorInfo::bytes() const {
  const auto bits = checked_product(shape, bit_width(dtype));
  if (!bits) fail(ErrorKind::argument, "tensor {}: its size overflows", quote(name));
  return *bits / 8;
}

}  // namespace headrace
