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

find_path(FATOPS_DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(_native MODULE NO_EXTRAS ${sources})
target_link_libraries(_native PRIVATE fatops)
target_include_directories(_native SYSTEM PRIVATE ${FATOPS_DLPACK_INCLUDE_DIR})
# An old Python.h includes crypt.h, which conda keeps in the environment and not in its compilers' sysroot.
if(Python_VERSION VERSION_LESS 3.9)
  target_compile_options(_native PRIVATE -idirafter${Python_INCLUDE_DIRS}/..)
endif()
fatops_link_portably(_native ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS _native LIBRARY DESTINATION fatops COMPONENT python EXCLUDE_FROM_ALL)
fatops_install_package(python fatops fatops/include EXCLUDE_FROM_ALL)
