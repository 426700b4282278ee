#pragma once

namespace headrace {

/// An optional capability of a Store that uploads a new object: a conditional write.
class ExclusiveUpload {
 public:
  virtual ~ExclusiveUpload() = default;

  /// Makes the store's `sync` fail with EEXIST, and change nothing, if the object exists by then.
  virtual void require_absent() = 0;
};

}  // namespace headrace
