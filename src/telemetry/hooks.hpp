// Counts what the hooks of Python's `headrace.enable()` do.
//
// A *hook* stands in for a function of PyTorch or safetensors. It *serves* a call, or else leaves
// the call to the original function for a reason. Every count goes to the process's Stats, and to
// the record of `headrace run`.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace headrace::telemetry {

inline constexpr std::array<std::string_view, 3> hook_names{"safetensors", "torch_load", "copies"};

struct UnservedReason {
  std::string_view code;
  std::string_view message;
};

inline constexpr auto unserved_reasons = std::to_array<UnservedReason>({
    {"small", "They were too small to gain."},
    {"pinned", "The host memory was pinned, so PyTorch's own copy runs at the link's rate."},
    {"autograd", "Autograd had to record them."},
    {"traced", "They were traced, transformed or captured in a CUDA graph."},
    {"tensor_type", "A tensor was sparse, quantized, shared or of a subclass."},
    {"layout", "A tensor had gaps, or the two tensors differed in shape or strides."},
    {"conversion", "Headrace's conversion might not have given the same bits as PyTorch's."},
    {"arguments", "Headrace does not serve that framework, device or argument."},
    {"file", "The source was not a file, or its tensors were not stored plainly in a zip archive."},
    {"error", "Headrace failed, and so the original function was called."},
});

/// Both throw if the hook or the reason is not in the tables above. `seconds` is the caller's wait.
void count_served(std::string_view hook, std::uint64_t bytes, double seconds);
void count_unserved(std::string_view reason, std::uint64_t bytes);

}  // namespace headrace::telemetry
