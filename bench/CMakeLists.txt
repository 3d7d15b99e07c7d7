# fatops_bench: Google Benchmark over the C API, on the cases of `fatops bench`.

find_package(benchmark 1.8 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

# The cases are compiled in, so that the program can be carried to another machine.
file(GLOB case_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/fatops/bench/cases/*.json)
foreach(file IN LISTS case_files)
  cmake_path(GET file STEM name)
  file(READ ${file} content)
  string(APPEND cases "${comma}\"${name}\": ${content}")
  set(comma ",")
endforeach()
file(CONFIGURE OUTPUT cases_json.inc CONTENT "R\"json({@cases@})json\"" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${case_files})

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(fatops_bench ${sources})
target_include_directories(fatops_bench PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_compile_definitions(fatops_bench PRIVATE FATOPS_HAS_CUDA=$<BOOL:${FATOPS_HAS_CUDA}>)
# Nothing that is timed is compiled here, and this halves the build.
target_compile_options(fatops_bench PRIVATE -O1)
target_link_libraries(fatops_bench PRIVATE fatops::fatops benchmark::benchmark nlohmann_json::nlohmann_json)
if(FATOPS_HAS_CUDA)
  target_link_libraries(fatops_bench PRIVATE CUDA::cudart_static)
endif()

add_test(NAME benchmarks_give_right_answers COMMAND fatops_bench --quick --benchmark_min_time=1x)
