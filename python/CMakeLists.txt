execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_native PRIVATE headrace headrace_internal)
# Keeps the static CUDA runtime apart from any that a framework has loaded.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
headrace_target(_native)

if(SKBUILD)
  install(TARGETS _native DESTINATION headrace)
endif()
