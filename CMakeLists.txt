cmake_minimum_required(VERSION 3.22)
project(headrace VERSION 0.1.0 LANGUAGES CXX)

set(HEADRACE_CUDA AUTO CACHE STRING "Use CUDA: ON, OFF, or AUTO where nvcc 12 or later is found")
set(HEADRACE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")
option(HEADRACE_TESTS "Build the tests and the example" OFF)
option(HEADRACE_FUZZ "Build the tests' fuzzer, with Clang" OFF)
option(HEADRACE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

if(HEADRACE_SANITIZE)
  add_compile_options(-fsanitize=${HEADRACE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${HEADRACE_SANITIZE})
endif()
if(HEADRACE_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

function(headrace_warnings target)
  set(flags -Wall -Wextra -Wshadow -Wconversion -Wno-missing-field-initializers)
  if(HEADRACE_WERROR)
    list(APPEND flags -Werror)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

add_subdirectory(src)
add_subdirectory(dropin)

add_executable(headrace_cli cli/bench.cpp cli/bench_page.cpp cli/bench_print.cpp cli/bench_tables.cpp
               cli/cache.cpp cli/child.cpp cli/copy.cpp cli/demo.cpp cli/doctor.cpp cli/inspect.cpp
               cli/load.cpp cli/main.cpp cli/pack.cpp cli/plot.cpp cli/reporting.cpp cli/run.cpp
               cli/scratch_folder.cpp cli/terminal.cpp cli/verify.cpp)
target_compile_options(headrace_cli PRIVATE $<$<CONFIG:Release>:-O1>)
add_dependencies(headrace_cli dropin)
set_target_properties(headrace_cli PROPERTIES OUTPUT_NAME headrace)
# Only the doctor's other process calls hwloc, so no other user of the library links it.
target_link_libraries(headrace_cli PRIVATE headrace CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json
                                           ${HWLOC_LIBRARY})
headrace_warnings(headrace_cli)

if(SKBUILD OR HEADRACE_PYTHON)
  add_subdirectory(python)
endif()

if(SKBUILD)
  # Within the package, where a repaired wheel's own libraries are always at the same distance.
  install(TARGETS headrace_cli DESTINATION headrace/bin)
else()
  include(cmake/Install.cmake)
endif()

if(HEADRACE_TESTS)
  add_executable(load_model examples/load_model.cpp)
  target_link_libraries(load_model PRIVATE headrace::headrace)
  if(HEADRACE_HAS_CUDA)
    add_executable(cufile_client benchmarks/files/client.cpp)
    target_include_directories(cufile_client PRIVATE src/base src/cufile ${URING_INCLUDE_DIR})
    target_link_libraries(cufile_client PRIVATE CUDA::cudart_static ${URING_LIBRARY})
    headrace_warnings(cufile_client)
  endif()
  enable_testing()
  add_subdirectory(tests)
endif()
