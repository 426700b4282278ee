// libFuzzer's entry. FUZZ_TARGET names the target.
#include "fuzz.hpp"
#include "node/system.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const std::string target = headrace::node::environment_variable({"FUZZ_TARGET"});
  headrace::fuzz::accepts(target, {data, size});
  return 0;
}
