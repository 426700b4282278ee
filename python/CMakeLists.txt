execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS binding/allocator.cpp
                    binding/buffers.cpp binding/credentials.cpp binding/dataset.cpp
                    binding/exchange.cpp binding/file.cpp binding/interpreter.cpp
                    binding/module.cpp binding/parts.cpp binding/save.cpp binding/values.cpp)
target_link_libraries(_native PRIVATE headrace)
# Keeps the static CUDA runtime apart from any that a framework has loaded.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
headrace_warnings(_native)

if(SKBUILD)
  install(TARGETS _native DESTINATION headrace)
endif()
