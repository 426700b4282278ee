// RankGroup: the processes that save or restore one step together.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "headrace/error.hpp"

namespace headrace::checkpoint {

/// The failure of some rank, which all the ranks now throw.
struct SharedError : Error {
  explicit SharedError(const Error& error) : Error(error) {}
};

/// By default, this process alone. All the ranks must make the same calls in the same order.
struct RankGroup {
  /// Runs `work`, and returns every rank's result. If it throws on any rank, all throw a
  /// SharedError. `work` may call `share` itself: a rank that fails before that inner call ends the
  /// inner call of the others.
  std::vector<std::string> share(const std::function<std::string()>& work) const;
  /// `share`, for work with no result.
  void together(const std::function<void()>& work) const;

  std::size_t rank = 0;
  std::size_t size = 1;
  /// Returns every rank's message. Throws an Error if a rank is lost, and then in every later call.
  std::function<std::vector<std::string>(const std::string&)> gather;
};

}  // namespace headrace::checkpoint
