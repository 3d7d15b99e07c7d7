# Host compiler settings that every target shares.

find_program(FATOPS_CCACHE ccache)
if(FATOPS_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${FATOPS_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${FATOPS_CCACHE})
endif()

# Before CUDA and GoogleTest look for it. They differ over -pthread, so the second configure would change every flag.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)

# Fused multiply-adds would move samples across pixel borders, so the kernels write out the ones they want.
set(FATOPS_HOST_FLAGS -ffp-contract=off -Wall -Wextra -Wno-psabi)
if(FATOPS_WARNINGS_AS_ERRORS)
  list(APPEND FATOPS_HOST_FLAGS -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${FATOPS_HOST_FLAGS}>")

# For the code that every call passes. GCC clears views and statuses with `rep stos`, which is slow to start: on an EPYC,
# memset takes 0.45 of 6.2 microseconds off a small call from Python.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(FATOPS_CALL_PATH_FLAGS -mstringop-strategy=libcall)
endif()

# conda's compilers add an RPATH into their environment through a specs file. Shipped binaries are linked with a copy
# of that file that lacks it.
set(portable_link_options -static-libstdc++ -static-libgcc LINKER:--gc-sections LINKER:--as-needed)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=specs OUTPUT_VARIABLE specs_file
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(IS_ABSOLUTE "${specs_file}")
    file(READ "${specs_file}" specs)
    string(REGEX REPLACE "-rpath [^ }\n]+" "" specs "${specs}")
    file(CONFIGURE OUTPUT ${CMAKE_BINARY_DIR}/portable.specs CONTENT "${specs}" @ONLY)
    list(APPEND portable_link_options -specs=${CMAKE_BINARY_DIR}/portable.specs)
  endif()
endif()
# A sanitizer's runtime replaces parts of the shared libstdc++, so these builds are not portable.
if(FATOPS_SANITIZERS)
  set(FATOPS_SANITIZER_FLAGS -fsanitize=${FATOPS_SANITIZERS} -fno-sanitize-recover=all -g1 -fno-omit-frame-pointer)
  set(is_instrumented "$<NOT:$<BOOL:$<TARGET_PROPERTY:FATOPS_UNINSTRUMENTED>>>")
  add_compile_options("$<$<AND:$<COMPILE_LANGUAGE:CXX>,${is_instrumented}>:${FATOPS_SANITIZER_FLAGS};-O1>")
  add_link_options(${FATOPS_SANITIZER_FLAGS})
  set(portable_link_options "")
endif()
foreach(kind SHARED MODULE)
  string(REGEX REPLACE "-Wl,-rpath,[^ ]+" "" CMAKE_${kind}_LINKER_FLAGS "${CMAKE_${kind}_LINKER_FLAGS}")
endforeach()

# Makes `target` need only glibc, and export only what `version_script` lists.
function(fatops_link_portably target version_script)
  target_link_options(${target} PRIVATE ${portable_link_options} LINKER:--version-script=${version_script})
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${version_script})
endfunction()
