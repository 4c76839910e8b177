# After `cmake --install`: cmake -S examples -B DIR -DCMAKE_PREFIX_PATH=PREFIX && cmake --build DIR
cmake_minimum_required(VERSION 3.22)
project(forerun_examples LANGUAGES CXX)

find_package(forerun 0.1 REQUIRED)

foreach(example stream own_drafter)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} forerun::forerun)
endforeach()
