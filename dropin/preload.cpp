// The preloaded libcufile.so.0. It is loaded into every process that a program starts, so it
// depends only on libc: a C++ runtime that it brought in would displace the program's own. The
// first cuFile call opens libheadrace-cufile.so, which does the work.
#include <dlfcn.h>
#include <pthread.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "storage/cufile/abi.hpp"

using namespace headrace::storage::cufile;
using std::size_t;

namespace {

const Calls* calls = nullptr;

void open_core() {
  Dl_info self{};
  std::array<char, PATH_MAX + 32> path{};
  if (dladdr(reinterpret_cast<void*>(open_core), &self) != 0 &&
      realpath(self.dli_fname, path.data()) != nullptr) {
    std::strcpy(std::strrchr(path.data(), '/'), "/libheadrace-cufile.so");
  }
  void* core = dlopen(path.data(), RTLD_NOW | RTLD_LOCAL);
  void* entry = core == nullptr ? nullptr : dlsym(core, "headrace_cufile_calls");
  if (entry == nullptr) {
    std::fprintf(stderr, "headrace: the cuFile drop-in cannot start: %s\n", dlerror());
    return;
  }
  calls = reinterpret_cast<const Calls* (*)()>(entry)();
}

bool has_core() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_core);
  return calls != nullptr;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The engine looks for this symbol to tell the drop-in from NVIDIA's library.
void headrace_drop_in() {}

// NOLINTBEGIN(bugprone-macro-parentheses): they are types and lists
#define HEADRACE_FORWARD(result, name, parameters, arguments)                      \
  result name parameters {                                                         \
    return has_core() ? calls->name arguments : as_result<result>(internal_error); \
  }
// NOLINTEND(bugprone-macro-parentheses)
HEADRACE_CUFILE_CALLS(HEADRACE_FORWARD)
}
#pragma GCC visibility pop
