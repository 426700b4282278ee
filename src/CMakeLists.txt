# A layer is a folder. It sees the headers of the layers that it links, and of no others.
add_library(headrace STATIC)
add_library(headrace::headrace ALIAS headrace)

function(headrace_layer name)
  cmake_parse_arguments(layer "" "" "USES" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp ${name}/*.cu)
  list(FILTER sources EXCLUDE REGEX ${unused_sources})
  add_library(headrace_${name} OBJECT ${sources})
  target_include_directories(headrace_${name} PUBLIC ${name} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(headrace_${name} PUBLIC ${layer_USES})
  headrace_warnings(headrace_${name})
  target_sources(headrace PRIVATE $<TARGET_OBJECTS:headrace_${name}>)
endfunction()

if(HEADRACE_HAS_CUDA)
  set(unused_sources "/no_cuda[.]cpp$")
  set(gpu_libraries CUDA::cudart_static)
else()
  set(unused_sources "/cuda_[a-z_]*[.](cpp|cu)$")
endif()

headrace_layer(base USES fmt::fmt nlohmann_json::nlohmann_json)
headrace_layer(codec USES headrace_base)
headrace_layer(format USES headrace_codec)
headrace_layer(cufile USES headrace_base)
headrace_layer(telemetry USES headrace_base)
headrace_layer(core USES headrace_codec headrace_telemetry)
headrace_layer(store USES headrace_core headrace_cufile)
headrace_layer(remote USES headrace_core)
headrace_layer(device USES headrace_core ${gpu_libraries})
headrace_layer(ops USES headrace_core headrace_format)
headrace_layer(save USES headrace_ops)
headrace_layer(dataset USES headrace_ops)
headrace_layer(factory USES headrace_ops headrace_store headrace_remote headrace_device)
headrace_layer(bench USES headrace_factory)
headrace_layer(doctor USES headrace_bench)
# Nothing in these is in a hurry, and they build in half the time.
target_compile_options(headrace_remote PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(headrace_doctor PRIVATE $<$<CONFIG:Release>:-O1>)

target_include_directories(headrace_base SYSTEM PRIVATE ${ISAL_INCLUDE_DIR})
target_include_directories(headrace_codec SYSTEM PRIVATE ${LZ4_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR})
target_include_directories(headrace_store SYSTEM PRIVATE ${URING_INCLUDE_DIR})
target_include_directories(headrace_remote SYSTEM PRIVATE ${CURL_INCLUDE_DIR} ${CRYPTO_INCLUDE_DIR}
                                                          ${PUGIXML_INCLUDE_DIR})
target_include_directories(headrace_doctor SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
if(HEADRACE_HAS_CUDA)
  target_include_directories(headrace_telemetry SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
target_compile_definitions(headrace_factory PRIVATE HEADRACE_VERSION="${PROJECT_VERSION}")

set_target_properties(headrace PROPERTIES LINKER_LANGUAGE CXX)
target_compile_features(headrace PUBLIC cxx_std_20)
target_include_directories(headrace PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(headrace PRIVATE fmt::fmt ${ISAL_LIBRARY} ${URING_LIBRARY} ${CURL_LIBRARY}
                                       ${CRYPTO_LIBRARY} ${PUGIXML_LIBRARY} ${LZ4_LIBRARY}
                                       ${ZSTD_LIBRARY} Threads::Threads ${gpu_libraries}
                                       ${CMAKE_DL_LIBS})
