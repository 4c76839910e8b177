include_directories(${CMAKE_CURRENT_SOURCE_DIR})
# Tests spend their time in the libraries, and compile twice as fast like this.
add_compile_options(-O0)

if(CMAKE_CROSSCOMPILING)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS support/*.cc)
add_library(test_support STATIC ${sources})
target_link_libraries(test_support PUBLIC forerun_backend GTest::gtest)
set_source_files_properties(support/emulated_kernels.cc PROPERTIES COMPILE_OPTIONS "-Wno-psabi;-O1")
set_source_files_properties(support/buffers.cc PROPERTIES COMPILE_OPTIONS -O1)

# One test program for each folder of tests, and one probe for each file in tools/.
function(forerun_tests folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  add_executable(${folder}_test ${sources})
  target_link_libraries(${folder}_test forerun_${folder} test_support GTest::gmock GTest::gtest_main)
  foreach(shard 0 1)  # so that the slowest program does not leave a core idle
    add_test(NAME ${folder}_${shard} COMMAND ${folder}_test --gtest_brief=1)
    set_tests_properties(${folder}_${shard} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard}")
  endforeach()
endfunction()

forerun_tests(backend)
# It calls template specialisations that the other files define, so it cannot precede them in one unit.
set_source_files_properties(backend/conformance.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(FORERUN_BACKEND_ONLY)
  return()
endif()
forerun_tests(base)
forerun_tests(io)
forerun_tests(text)
forerun_tests(engine)
forerun_precompile(io_test text_test engine_test)
set_tests_properties(engine_0 engine_1 PROPERTIES COST 1)  # the slowest start first
if(FORERUN_SANITIZE)  # the op tests take the emulated kernels through the sanitizers
  set_property(TEST engine_0 engine_1 APPEND PROPERTY ENVIRONMENT "GTEST_FILTER=-*emulated*")
endif()

file(GLOB probes CONFIGURE_DEPENDS tools/*.cc)
list(FILTER probes EXCLUDE REGEX /image_probe.cc$)  # it needs no engine
add_executable(image_probe tools/image_probe.cc)
target_link_libraries(image_probe forerun_image)
foreach(source ${probes})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} forerun_engine test_support)
  forerun_precompile(${name})
endforeach()
