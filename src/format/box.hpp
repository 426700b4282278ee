// The pieces into which ranks cut a tensor.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "headrace/tensor.hpp"

namespace headrace {

struct Box {
  Shape corner;
  Shape shape;
};

/// What is wrong, unless the boxes hold each element of the tensor exactly once.
std::optional<std::string> tiling_fault(const TensorInfo& tensor, std::vector<const Box*> boxes);

}  // namespace headrace
