# The example, built as a user would build it.
cmake_minimum_required(VERSION 3.22)
project(headrace_user LANGUAGES CXX)

find_package(headrace REQUIRED)
add_executable(load_model ../../examples/load_model.cpp)
target_link_libraries(load_model PRIVATE headrace::headrace)
