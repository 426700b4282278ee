#include "headrace/tensor.hpp"

#include "arithmetic.hpp"
#include "fail.hpp"

namespace headrace {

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
