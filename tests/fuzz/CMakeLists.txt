# A project of its own, since libFuzzer needs Clang and instruments every file. scripts/fuzz.sh runs it.
cmake_minimum_required(VERSION 3.22)
project(forerun_fuzz LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(FATAL_ERROR "libFuzzer needs Clang; configure with -DCMAKE_CXX_COMPILER=clang++-22")
endif()

include(../../cmake/settings.cmake)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only")
add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)
# AddressSanitizer misses an index that is past a container's size and inside its memory.
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_compile_definitions(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)  # lowers the limits of a chat template

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(PkgConfig REQUIRED)
pkg_check_modules(unicode REQUIRED IMPORTED_TARGET libpcre2-8>=10.40 libutf8proc)
pkg_check_modules(zip REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(codecs REQUIRED IMPORTED_TARGET libjpeg libpng zlib libwebp libwebpdemux)
find_package(GIF 5.1 REQUIRED)

forerun_folder(base Threads::Threads)
forerun_folder(io forerun_base fmt::fmt nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::zip)
forerun_folder(text forerun_io PkgConfig::unicode)
file(GLOB jinja ${FORERUN_ROOT}/src/text/jinja/*.cc ${FORERUN_ROOT}/src/text/chat_template.cc)
set_source_files_properties(${jinja} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # their private names do not mix
forerun_folder(image forerun_base fmt::fmt PkgConfig::codecs GIF::GIF)

file(GLOB plain ${FORERUN_ROOT}/src/ops/*.cc ${FORERUN_ROOT}/src/backend/*.cc ${FORERUN_ROOT}/src/backend/reference/*.cc)
add_library(forerun_backend STATIC ${plain})
forerun_folder(comm forerun_backend forerun_base fmt::fmt ${CMAKE_DL_LIBS})
forerun_folder(checkpoint forerun_io forerun_backend)
forerun_folder(layers forerun_checkpoint forerun_comm)
forerun_folder(models forerun_layers)

# No target reaches these, and they need more outside libraries.
file(GLOB_RECURSE unused ${FORERUN_ROOT}/src/io/http*.cc ${FORERUN_ROOT}/src/io/hub*.cc
                         ${FORERUN_ROOT}/src/io/link*.cc ${FORERUN_ROOT}/src/text/grammar*.cc)
set_source_files_properties(${unused} PROPERTIES HEADER_FILE_ONLY ON SKIP_UNITY_BUILD_INCLUSION ON)

file(GLOB targets CONFIGURE_DEPENDS *_fuzz.cc)
foreach(source ${targets})
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  if(NOT name STREQUAL image_fuzz)
    target_link_libraries(${name} forerun_text)
  endif()
endforeach()
target_link_libraries(gguf_model_fuzz forerun_models)
target_link_libraries(image_fuzz forerun_image)
