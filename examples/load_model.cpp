// Loads a model onto the GPU, or into host memory where there is none.
//
//   load_model MODEL [GLOB...]
#include <headrace/headrace.hpp>
#include <iostream>

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: load_model MODEL [GLOB...]\n";
    return 2;
  }
  try {
    headrace::LoadOptions options;
    if (headrace::gpu_count() == 0) options.device = headrace::DeviceId();
    if (argc > 2) options.names.emplace(argv + 2, argv + argc);

    const headrace::Loaded model = headrace::load(argv[1], options);

    for (const auto& [name, tensor] : model.tensors) {
      std::cout << headrace::printable(name) << ": " << tensor.memory.size << " bytes of "
                << to_string(tensor.dtype) << " on " << to_string(tensor.memory.device) << '\n';
    }
    std::cout << model.report.to_json() << '\n';
  } catch (const headrace::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
