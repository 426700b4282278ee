// Reading slices into the caller's targets in the background, as a rank of a group does.
#pragma once

#include <list>
#include <vector>

#include "model/tensor_read.hpp"
#include "util/fork.hpp"

namespace headrace::model {

/// Any thread may wait or cancel. The destructor cancels. The context and the targets' memory must
/// outlive it.
class PendingRead {
 public:
  /// Starts reading each item into its target. The targets may be on several devices, and a tensor
  /// may be selected more than once. Throws unless each item fits its target.
  PendingRead(const ReadContext& context, Selection selection, std::vector<Tensor> targets,
              Stream stream);

  /// Whether `wait` would return or throw at once. It sleeps for at most `timeout`.
  bool ends_within(std::chrono::milliseconds timeout);
  void wait();
  /// Returns when nothing is being written any more.
  void cancel();

 private:
  std::list<TensorRead>& reads();

  const ReadContext context_;
  const pid_t process_ = process_id();
  PerProcess<std::list<TensorRead>> reads_;
};

/// Throws unless this is `process`, which started reads of the model. A forked child lacks the
/// threads that would finish them.
void check_not_forked(const ModelReader& model, pid_t process);

}  // namespace headrace::model
