# Finds the system libraries, and names all that are missing in one message.
find_package(Threads REQUIRED)
set(missing "")

macro(headrace_need package debian_name)
  find_package(${package} QUIET CONFIG)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${debian_name})
  endif()
endmacro()

headrace_need(fmt libfmt-dev)
headrace_need(nlohmann_json nlohmann-json3-dev)
headrace_need(CLI11 libcli11-dev)
if(HEADRACE_TESTS)
  headrace_need(GTest libgtest-dev)
endif()

macro(headrace_need_plain prefix header library)
  find_path(${prefix}_INCLUDE_DIR ${header})
  find_library(${prefix}_LIBRARY ${library})
  if(NOT ${prefix}_INCLUDE_DIR OR NOT ${prefix}_LIBRARY)
    list(APPEND missing lib${library}-dev)
  endif()
endmacro()

headrace_need_plain(HWLOC hwloc.h hwloc)
headrace_need_plain(ISAL isa-l/crc.h isal)
headrace_need_plain(URING liburing.h uring)

if(SKBUILD OR HEADRACE_PYTHON)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
  if(NOT Python_FOUND)
    list(APPEND missing python3-dev)
  endif()
endif()

if(missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "Headrace needs system libraries that are missing. On Debian or Ubuntu, run:\n"
                      "  sudo apt-get install ${missing}\n")
endif()
