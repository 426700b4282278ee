// Stepping through a pickle's opcodes, without interpreting them.
#pragma once

#include <string>
#include <string_view>

#include "format/byte_cursor.hpp"

namespace headrace::format::torch {

/// Moves the cursor past one pickle. Throws for an opcode that Python 3 does not write in protocols
/// 2 to 5, and for a memo index so large that it would waste an unpickler's memory.
void skip_pickle(ByteCursor& in);

/// The pickle without the memo entries that it never reads. They are a quarter of the opcodes that
/// torch.save writes, and PyTorch's unpickler takes over a microsecond for each. A pickle that
/// `skip_pickle` refuses is returned as it is, for the unpickler to explain.
std::string without_unused_memos(std::string_view pickle);

}  // namespace headrace::format::torch
