set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE -O2)

# Most compile time goes to headers, so a unity build halves the first build.
option(CMAKE_UNITY_BUILD "Compile each folder as one file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

find_program(CCACHE ccache)
if(CCACHE)
  # CCACHE_BASEDIR makes paths relative, so a wheel's build folder shares cache hits with the one beside it.
  # ccache takes nvcc's -gencode for a debug flag, and would then hash the build folder's path.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${CMAKE_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

# No FMA contraction: fusing in one code path and not in another would change a row's bits.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra;-Wno-missing-field-initializers>")

# GCC 13 warns falsely about any reference that a call with a temporary argument returns.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-reference>)
endif()

add_link_options(LINKER:--build-id)  # --kv-dir tells builds apart by it

if(FORERUN_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1")
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

if(FORERUN_QUICK)
  set(CMAKE_CXX_FLAGS_RELEASE -g1)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fPIC>)  # executables share the libraries' precompiled header
endif()

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH FORERUN_ROOT)
include_directories(${FORERUN_ROOT}/include ${FORERUN_ROOT}/src)

# The static library forerun_<folder>, from every C++ file under src/<folder>, linked to the other arguments.
function(forerun_folder folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${FORERUN_ROOT}/src/${folder}/*.cc)
  add_library(forerun_${folder} STATIC ${sources})
  target_link_libraries(forerun_${folder} PUBLIC ${ARGN})
endfunction()

# In FORERUN_QUICK builds, shares one precompiled header among targets that include nlohmann's JSON.
function(forerun_precompile)
  foreach(target ${ARGN})
    if(FORERUN_QUICK AND NOT target STREQUAL forerun_io)
      target_precompile_headers(${target} REUSE_FROM forerun_io)
    elseif(FORERUN_QUICK)
      target_precompile_headers(${target} PRIVATE ${FORERUN_ROOT}/cmake/precompiled.h)
    endif()
  endforeach()
endfunction()
