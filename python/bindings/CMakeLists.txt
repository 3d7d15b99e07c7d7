# fatops._native, and the copy of the C++ package that goes beside it.

# Whatever was found out about another interpreter is forgotten.
if(DEFINED CACHE{FATOPS_LAST_PYTHON} AND NOT FATOPS_LAST_PYTHON STREQUAL "${Python_EXECUTABLE}")
  get_property(stale DIRECTORY PROPERTY CACHE_VARIABLES)
  list(FILTER stale INCLUDE REGEX "^(_Python|PYTHON|_?pybind11)_")
  foreach(variable IN LISTS stale)
    unset(${variable} CACHE)
  endforeach()
endif()
set(FATOPS_LAST_PYTHON "${Python_EXECUTABLE}" CACHE INTERNAL "")

find_package(Python 3.7 REQUIRED COMPONENTS Interpreter Development.Module)
# The interpreter's own pybind11 comes first, since one build folder serves every Python and 3.7 needs pybind11 2.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import pybind11; print(pybind11.get_cmake_dir())"
                OUTPUT_VARIABLE own_pybind11 OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(own_pybind11)
  set(pybind11_DIR ${own_pybind11})
endif()
find_package(pybind11 2.13 CONFIG REQUIRED)

# CMAKE_PREFIX_PATH comes first, so that every release wheel has the pinned header; then the copy that PyPI's
# apache-tvm-ffi ships; then the system's or conda's. It is not cached, since pip deletes its build environment.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('tvm_ffi').origin)"
                OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
string(REPLACE "__init__.py" "include" tvm_ffi_headers "${tvm_ffi}")
find_path(FATOPS_DLPACK_INCLUDE_DIR dlpack/dlpack.h HINTS ${tvm_ffi_headers} PATHS $ENV{CONDA_PREFIX}/include NO_CACHE)
if(NOT FATOPS_DLPACK_INCLUDE_DIR)
  message(FATAL_ERROR "fatops: the Python module needs dlpack/dlpack.h, and it was not found. Install Debian's or "
                      "Ubuntu's libdlpack-dev, or conda-forge's dlpack, or on Python 3.8 or later PyPI's apache-tvm-ffi. "
                      "For a copy elsewhere, set CMAKE_ARGS=-DFATOPS_DLPACK_INCLUDE_DIR=FOLDER.")
endif()
# Only this header is wanted of its folder, which may also hold another Python's pybind11.
configure_file(${FATOPS_DLPACK_INCLUDE_DIR}/dlpack/dlpack.h include/dlpack/dlpack.h COPYONLY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(_native MODULE NO_EXTRAS ${sources})
target_link_libraries(_native PRIVATE fatops)
target_compile_options(_native PRIVATE ${FATOPS_CALL_PATH_FLAGS})
target_include_directories(_native SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)
# An old Python.h includes crypt.h, which conda keeps in the environment and not in its compilers' sysroot.
if(Python_VERSION VERSION_LESS 3.9)
  target_compile_options(_native PRIVATE -idirafter${Python_INCLUDE_DIRS}/..)
endif()
fatops_link_portably(_native ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS _native LIBRARY DESTINATION fatops COMPONENT python EXCLUDE_FROM_ALL)
fatops_install_package(python fatops fatops/include EXCLUDE_FROM_ALL)
