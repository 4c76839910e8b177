find_package(GTest REQUIRED)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

# One test program for each folder of tests, and one probe for each file in tools/.
foreach(folder io text)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  if(sources)
    add_executable(${folder}_test ${sources})
    target_link_libraries(${folder}_test forerun_${folder} GTest::gmock GTest::gtest_main)
  endif()
endforeach()

file(GLOB probes CONFIGURE_DEPENDS tools/*.cc)
foreach(source ${probes})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} forerun_text)
endforeach()
