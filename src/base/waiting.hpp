// Waiting for servers. Each wait answers the thread's PollScope.
#pragma once

#include <cstddef>
#include <exception>
#include <functional>

#include "headrace/detail/waiting.hpp"
#include "poll.hpp"

namespace headrace {

using detail::PollScope;

/// Whether nobody wants the result of some work any more. Any thread may ask, until the work ends.
using IsAbandoned = std::function<bool()>;
/// Is called once, from any thread, with the failure or with null.
using Ending = std::function<void(std::exception_ptr)>;

/// Starts some work and waits for its end. If the poll throws, the work is abandoned and has ended
/// before this does. `start` either throws or has the ending called.
void await(const std::function<void(IsAbandoned, Ending)>& start);

/// Calls `each` with every number below `count`, on several threads, and throws the first failure.
void side_by_side(std::size_t count, const std::function<void(std::size_t)>& each);

/// For cleaning up after a failure, when the server may be what has failed: it throws an Error once
/// a few seconds have passed.
Poll brief_patience();

}  // namespace headrace
