#include "checkpoint/rank_group.hpp"

#include <optional>
#include <sstream>

#include "checkpoint/run_steps.hpp"
#include "util/error.hpp"

namespace headrace::checkpoint {
namespace {

// The first character of a message says whether a result or a failure follows.
constexpr char result_mark = '+';

std::string failure_message(const Error& error) {
  return fmt::format("-{} {} {} {}", static_cast<int>(error.kind()),
                     static_cast<int>(error.cause()), error.system_error(), error.what());
}

Error failure_in(const std::string& message, std::size_t rank) {
  std::istringstream fields(message.substr(1));
  int kind = 0;
  int cause = 0;
  int code = 0;
  std::string text;
  std::getline(fields >> kind >> cause >> code, text);
  return {static_cast<ErrorKind>(kind), fmt::format("rank {} failed:{}", rank, text),
          static_cast<ErrorCause>(cause), code};
}

}  // namespace

std::vector<std::string> RankGroup::share(const std::function<std::string()>& work) const {
  if (size == 1) return {work()};
  std::string own;
  try {
    own = result_mark + work();
  } catch (const SharedError&) {
    throw;
  } catch (const Error& error) {
    own = failure_message(error);
  } catch (...) {
    gather(failure_message({ErrorKind::storage, "it was interrupted", ErrorCause::cancelled}));
    throw;
  }
  std::vector<std::string> all = gather(own);
  // A restore goes on after damage, which it must not do if any rank has another failure.
  std::optional<Error> failure;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (all[i].starts_with(result_mark)) {
      all[i].erase(0, 1);
    } else if (!failure || (is_damage(*failure) && !is_damage(failure_in(all[i], i)))) {
      failure = failure_in(all[i], i);
    }
  }
  if (failure) throw SharedError(*failure);
  return all;
}

void RankGroup::together(const std::function<void()>& work) const {
  share([&] {
    work();
    return std::string();
  });
}

}  // namespace headrace::checkpoint
