#include "credentials.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <cerrno>
#include <memory>

#include "headrace/detail/credentials.hpp"
#include "headrace/error.hpp"
#include "interpreter.hpp"

namespace headrace::python {
namespace {

using Parts = std::tuple<std::string, std::string, std::string, std::optional<double>>;

// On a thread of the engine's. No Python object leaves it, not even in an exception.
std::optional<Credentials> ask(const char* function, nb::handle argument) {
  const VisitingThread visit;
  try {
    const nb::object found = nb::module_::import_("headrace._credentials").attr(function)(argument);
    if (found.is_none()) return std::nullopt;
    const auto [key_id, secret, token, expiration] = nb::cast<Parts>(found);
    Credentials credentials{key_id, secret, token};
    if (expiration)
      credentials.expiration.emplace(std::chrono::seconds(static_cast<std::int64_t>(*expiration)));
    return credentials;
  } catch (const nb::python_error& error) {
    throw Error(ErrorKind::storage, nb::str(error.value()).c_str(), EACCES);
  }
}

}  // namespace

std::function<Credentials()> credentials_from(nb::object callback) {
  const std::shared_ptr<PyObject> held(callback.release().ptr(), release_later);
  return [held] { return ask("from_callback", held.get()).value(); };
}

void lend_credential_libraries() {
  detail::set_hub_client([] { return ask("from_huggingface_hub", Py_None); });
  detail::set_credential_chain([] { return ask("from_botocore", Py_None); });
}

}  // namespace headrace::python
