#include "credentials.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include <memory>

#include "interpreter.hpp"
#include "storage/hub/hub_settings.hpp"
#include "storage/s3/aws_credentials.hpp"
#include "util/error.hpp"

namespace headrace::python {
namespace {

using CredentialFields = std::tuple<std::string, std::string, std::string, std::optional<double>>;

// Calls a function of _credentials.py on a thread of the engine's. No Python object leaves this
// call, not even in an exception.
std::optional<Credentials> call_provider(const char* function, auto... arguments) {
  const VisitingThread visit;
  try {
    const nb::object found =
        nb::module_::import_("headrace._credentials").attr(function)(arguments...);
    if (found.is_none()) return std::nullopt;
    const auto [key_id, secret, token, expiration] = nb::cast<CredentialFields>(found);
    Credentials credentials{key_id, secret, token};
    if (expiration)
      credentials.expiration.emplace(std::chrono::seconds(static_cast<std::int64_t>(*expiration)));
    return credentials;
  } catch (const nb::python_error& error) {
    throw Error(ErrorKind::storage, nb::str(error.value()).c_str(), ErrorCause::denied);
  }
}

}  // namespace

std::function<Credentials()> credentials_from(nb::object callback) {
  const std::shared_ptr<PyObject> held(callback.release().ptr(), release_later);
  return [held] { return call_provider("from_callback", nb::handle(held.get())).value(); };
}

void lend_credential_libraries() {
  storage::hub::set_hub_token_provider([] { return call_provider("from_huggingface_hub"); });
  storage::s3::set_aws_credential_provider([] { return call_provider("from_botocore"); });
}

}  // namespace headrace::python
