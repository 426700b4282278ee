file(GLOB test_sources CONFIGURE_DEPENDS cpp/*_test.cpp)
add_executable(headrace_tests
  support/deferred_device.cpp
  support/faulty_store.cpp
  support/rig.cpp
  support/test_model.cpp
  support/web_server.cpp
  ${test_sources})
target_include_directories(headrace_tests PRIVATE support)
target_link_libraries(headrace_tests PRIVATE headrace headrace_internal GTest::gmock GTest::gtest_main)
# Checking a test's logic needs no speed, and optimising these takes minutes.
target_compile_options(headrace_tests PRIVATE -Og)
headrace_target(headrace_tests)
# As one unit, the tests would keep one core busy long after the others had finished.
list(FILTER test_sources INCLUDE REGEX "/[a-l][^/]*$")
set_source_files_properties(${test_sources} PROPERTIES UNITY_GROUP cpp_first_half)
if(HEADRACE_HAS_CUDA)
  target_link_libraries(headrace_tests PRIVATE CUDA::cudart_static)
  target_compile_definitions(headrace_tests PRIVATE HEADRACE_HAS_CUDA
                             ANS_INPUTS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/inputs/ans")
endif()

add_library(fake_cufile MODULE support/fake_cufile.cpp)
target_include_directories(fake_cufile PRIVATE ${PROJECT_SOURCE_DIR}/src)
headrace_warnings(fake_cufile)
add_dependencies(headrace_tests fake_cufile)

# The Python tests build these for themselves. Here they meet the warnings and the linter.
add_library(watched_calls MODULE support/watched_calls.cpp)
headrace_warnings(watched_calls)
add_library(old_cufile MODULE support/old_cufile.cpp)
headrace_warnings(old_cufile)
if(HEADRACE_HAS_CUDA)
  add_library(nvtx_tool MODULE support/nvtx_tool.cpp)
  target_include_directories(nvtx_tool SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  headrace_warnings(nvtx_tool)
endif()

add_subdirectory(fuzz)

add_test(NAME cpp COMMAND headrace_tests --gtest_brief=1)
add_test(NAME installed_package
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/installed/run ${PROJECT_BINARY_DIR})
