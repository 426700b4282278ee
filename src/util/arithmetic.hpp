// Sizes, alignment, and arithmetic that notices overflow.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

/// Marks a function that is compiled for the host and for the GPU, so that the two agree.
#ifdef __CUDACC__
#define HEADRACE_PORTABLE __host__ __device__ __forceinline__
#else
#define HEADRACE_PORTABLE inline
#endif

namespace headrace::inline util {

inline constexpr std::uint64_t KiB = 1024;
inline constexpr std::uint64_t MiB = 1024 * KiB;
inline constexpr std::uint64_t huge_page = 2 * MiB;

constexpr std::uint64_t align_down(std::uint64_t value, std::uint64_t unit) {
  return value - value % unit;
}

constexpr std::uint64_t align_up(std::uint64_t value, std::uint64_t unit) {
  return align_down(value + unit - 1, unit);
}

inline std::optional<std::uint64_t> checked_multiply(std::uint64_t a, std::uint64_t b) {
  std::uint64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result)) return std::nullopt;
  return result;
}

/// The product of the sizes, left to right, times `unit`; unset if any step overflows.
inline std::optional<std::uint64_t> checked_product(std::span<const std::uint64_t> sizes,
                                                    std::uint64_t unit) {
  std::uint64_t result = 1;
  for (const std::uint64_t size : sizes) {
    if (__builtin_mul_overflow(result, size, &result)) return std::nullopt;
  }
  return checked_multiply(result, unit);
}

}  // namespace headrace::inline util
