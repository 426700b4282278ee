// What a selected part of a tensor needs from one of the places where the tensor lies.
#pragma once

#include <vector>

#include "selection.hpp"

namespace headrace {

/// Whether it needs any element from there. That opens no file.
bool needs(const Part& part, const Model::Place& place);

/// Appends the pieces that fill those elements of the target, in file order. `stored` describes
/// the whole tensor.
void append_overlap(std::vector<Piece>& pieces, const TensorInfo& stored, const Part& part,
                    const Model::Place& place, const Tensor& target);

}  // namespace headrace
