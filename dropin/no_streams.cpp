// A build without CUDA has no streams.
#include "calls.hpp"

namespace headrace::dropin {

Status cuFileStreamRegister(void*, unsigned) { return {async_not_supported}; }
Status cuFileStreamDeregister(void*) { return {async_not_supported}; }

Status cuFileReadAsync(void*, void*, size_t*, off_t*, off_t*, ssize_t*, void*) {
  return {async_not_supported};
}

Status cuFileWriteAsync(void*, void*, size_t*, off_t*, off_t*, ssize_t*, void*) {
  return {async_not_supported};
}

}  // namespace headrace::dropin
