# Builds aws-c-auth, AWS's library for credentials and signatures, which Debian 12 and Ubuntu 24.04
# lack. Sets AWS_OBJECT to one object file, and AWS_INCLUDE_DIR.
#
# The object's symbols get the prefix headrace_, so that a program can link AWS's SDK too. The
# header aws/renamed.h maps the names. Three functions that the library calls are replaced by those
# at the end of src/storage/s3/aws_chain.cpp.
set(HEADRACE_AWS_BUILD "$ENV{HEADRACE_AWS_BUILD}" CACHE PATH
    "A folder in which several builds share aws-c-auth")
if(NOT HEADRACE_AWS_BUILD)
  set(HEADRACE_AWS_BUILD ${PROJECT_BINARY_DIR}/aws)
endif()

function(headrace_run)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE result OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT result EQUAL 0)
    list(JOIN ARGN " " command)
    message(FATAL_ERROR "aws-c-auth cannot be built, because this failed (${result}):\n"
                        "  ${command}\n${output}")
  endif()
  set(output "${output}" PARENT_SCOPE)
endfunction()

function(headrace_build_aws folder requirements)
  file(LOCK ${folder} DIRECTORY GUARD FUNCTION)
  if(EXISTS ${folder}/aws.o)
    return()
  endif()
  message(STATUS "Downloading aws-c-auth with pip, and building it, which takes about a minute")
  set(work ${folder}/work)
  file(REMOVE_RECURSE ${work})
  find_program(Python_EXECUTABLE python3 REQUIRED)
  headrace_run(${Python_EXECUTABLE} -m pip download --no-deps --dest ${work} -r ${requirements})
  file(GLOB archive ${work}/awscrt-*)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${work}
       PATTERNS */crt/CMakeLists.txt */crt/aws-c* */crt/s2n)
  file(GLOB source ${work}/*/crt)
  headrace_run(${CMAKE_COMMAND} -S ${source} -B ${work}/build -G ${CMAKE_GENERATOR}
               -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -DCMAKE_BUILD_TYPE=MinSizeRel
               -DCMAKE_TOOLCHAIN_FILE=${CMAKE_TOOLCHAIN_FILE} -DCMAKE_C_FLAGS=-fPIC -DUSE_OPENSSL=ON)
  headrace_run(${CMAKE_COMMAND} --build ${work}/build --target aws-c-auth)

  file(GLOB archives ${work}/build/aws-c-*/*.a ${work}/build/deps/S2N/install/*/libs2n.a)
  headrace_run(${CMAKE_LINKER} -r -o ${work}/aws.o --wrap=s2n_connection_get_delay
               --whole-archive ${work}/build/aws-c-auth/libaws-c-auth.a --no-whole-archive
               --start-group ${archives} --end-group)
  headrace_run(${CMAKE_NM} --extern-only --defined-only --portability ${work}/aws.o)
  string(REGEX REPLACE "([^ \n]+) [^\n]*" "\\1 headrace_\\1" names "${output}")
  file(WRITE ${work}/names "${names}getenv headrace_aws_getenv\n"
       "X509_STORE_set_default_paths headrace_aws_default_paths\n"
       "__wrap_s2n_connection_get_delay headrace_aws_closing_delay\n")
  string(REGEX MATCHALL "\n(g_)?aws_[^\n]+" public "\n${names}")
  string(REGEX REPLACE ";?\n" "\n#define " defines "${public}")
  file(WRITE ${folder}/include/aws/renamed.h "#pragma once${defines}\n")
  file(GLOB headers ${source}/aws-c-*/include/aws ${work}/build/aws-c-common/generated/include/aws)
  file(COPY ${headers} DESTINATION ${folder}/include)
  headrace_run(${CMAKE_OBJCOPY} --redefine-syms=${work}/names ${work}/aws.o)
  file(RENAME ${work}/aws.o ${folder}/aws.o)
  file(REMOVE_RECURSE ${work})
endfunction()

# The folder's name changes with the version, this recipe and the target.
set(requirements ${CMAKE_CURRENT_LIST_DIR}/aws-requirements.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${requirements})
file(MD5 ${requirements} version)
file(MD5 ${CMAKE_CURRENT_LIST_FILE} recipe)
string(MD5 digest ${version}${recipe})
set(folder ${HEADRACE_AWS_BUILD}/${CMAKE_SYSTEM_PROCESSOR}-${digest})
headrace_build_aws(${folder} ${requirements})
set(AWS_OBJECT ${folder}/aws.o)
set(AWS_INCLUDE_DIR ${folder}/include)
