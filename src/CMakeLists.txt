add_library(headrace STATIC)
add_library(headrace::headrace ALIAS headrace)

if(HEADRACE_HAS_CUDA)
  set(unused_sources "/no_cuda[.]cpp$")
  set(gpu_libraries CUDA::cudart_static)
else()
  set(unused_sources "/device/cuda/")
endif()

# What the command, the extension, the drop-in and the tests need to include the folders of src.
add_library(headrace_internal INTERFACE)
target_include_directories(headrace_internal INTERFACE . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(headrace_internal INTERFACE fmt::fmt nlohmann_json::nlohmann_json)

function(headrace_objects name)
  list(TRANSFORM ARGN APPEND "/*.cpp" OUTPUT_VARIABLE cxx_patterns)
  list(TRANSFORM ARGN APPEND "/*.cu" OUTPUT_VARIABLE cuda_patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${cxx_patterns} ${cuda_patterns})
  list(FILTER sources EXCLUDE REGEX ${unused_sources})
  add_library(${name} OBJECT ${sources})
  target_link_libraries(${name} PRIVATE headrace_internal ${gpu_libraries})
  target_include_directories(${name} SYSTEM PRIVATE
                             ${ISAL_INCLUDE_DIR} ${LZ4_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR}
                             ${URING_INCLUDE_DIR} ${CURL_INCLUDE_DIR} ${CRYPTO_INCLUDE_DIR}
                             ${PUGIXML_INCLUDE_DIR} ${HWLOC_INCLUDE_DIR} ${HWY_INCLUDE_DIR})
  target_compile_definitions(${name} PRIVATE HEADRACE_VERSION="${PROJECT_VERSION}")
  headrace_target(${name})
  target_sources(headrace PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

headrace_objects(headrace_data_path util node codec format format/* telemetry device device/* storage
                 storage/local storage/cufile engine model table checkpoint dataset)
# The other backends wait for servers, and the tools touch no tensor's bytes. They build in half the
# time at -O1.
file(GLOB backends RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS storage/*)
list(FILTER backends EXCLUDE REGEX "[.]|/(local|cufile)$")
headrace_objects(headrace_control_path ${backends} tools tools/*)
target_compile_options(headrace_control_path PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(headrace_control_path SYSTEM PRIVATE ${AWS_INCLUDE_DIR})
target_sources(headrace PRIVATE ${AWS_OBJECT})

# A program that reads a pickle runs this script in a child process, so the library holds its text.
set(unpickler_path ${PROJECT_SOURCE_DIR}/python/headrace/_formats/pickles.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${unpickler_path})
file(READ ${unpickler_path} UNPICKLER_SCRIPT)
configure_file(format/torch/script.cpp.in unpickler_script.cpp @ONLY)
target_sources(headrace PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/unpickler_script.cpp)

# These stay objects of their own. Only the command may need hwloc, the fuzzer replaces the next
# two, and Highway includes the last once for each instruction set.
set_source_files_properties(tools/doctor/probe_child.cpp tools/doctor/probe_topology.cpp
                            storage/http/backoff.cpp storage/http/http_client.cpp codec/ans_rows.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

set_target_properties(headrace PROPERTIES LINKER_LANGUAGE CXX)
target_compile_features(headrace PUBLIC cxx_std_20)
target_include_directories(headrace PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(headrace PRIVATE fmt::fmt ${ISAL_LIBRARY} ${URING_LIBRARY} ${CURL_LIBRARY}
                                       ${CRYPTO_LIBRARY} ${PUGIXML_LIBRARY} ${LZ4_LIBRARY}
                                       ${ZSTD_LIBRARY} ${HWY_LIBRARY} Threads::Threads
                                       ${gpu_libraries} ${CMAKE_DL_LIBS})
