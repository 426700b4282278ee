# The drop-in is two libraries: the preloaded libcufile.so.0, and the core that it opens at the
# first call. They are installed in a private folder, so that no program loads them by accident.
if(HEADRACE_HAS_CUDA)
  set(stream_sources streams.cpp)
else()
  set(stream_sources no_streams.cpp)
endif()

add_library(dropin_core MODULE batches.cpp calls.cpp driver.cpp file_handle.cpp registry.cpp
            reopened_files.cpp statistics.cpp ${stream_sources})
set_target_properties(dropin_core PROPERTIES OUTPUT_NAME headrace-cufile)
target_link_libraries(dropin_core PRIVATE headrace headrace_internal
                      $<$<BOOL:${HEADRACE_HAS_CUDA}>:CUDA::cudart_static>)
target_link_options(dropin_core PRIVATE LINKER:--exclude-libs,ALL)

add_library(dropin SHARED preload.cpp)
set_target_properties(dropin PROPERTIES OUTPUT_NAME cufile SOVERSION 0)
target_include_directories(dropin PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(dropin PRIVATE -fno-exceptions -fno-threadsafe-statics)
target_link_options(dropin PRIVATE LINKER:--as-needed)
target_link_libraries(dropin PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(dropin dropin_core)

headrace_warnings(dropin)
headrace_target(dropin_core)

if(SKBUILD)
  set(folder headrace/libexec/headrace)
else()
  set(folder libexec/headrace)
endif()
# `headrace run` puts the same folder on PYTHONPATH.
configure_file(sitecustomize.py . COPYONLY)
install(FILES sitecustomize.py DESTINATION ${folder})
install(TARGETS dropin dropin_core LIBRARY DESTINATION ${folder} NAMELINK_SKIP)
