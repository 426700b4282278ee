// Descriptors that a forked child must not keep. A data loader's worker would hold a killed saver's
// lock, and the space of a checkpoint that has been removed, for as long as it lived.
#pragma once

namespace headrace {

/// Until `forget_unforked`, a child has /dev/null under this number.
void keep_from_children(int fd);
void forget_unforked(int fd);

}  // namespace headrace
