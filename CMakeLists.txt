cmake_minimum_required(VERSION 3.22)
project(forerun VERSION 0.1.0 LANGUAGES CXX)

option(FORERUN_CUDA "Build the CUDA back end if nvcc is there" ON)
option(FORERUN_TESTS "Build the tests" OFF)
option(FORERUN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FORERUN_BACKEND_ONLY "Build only the back ends, which need no outside library, as for testing another CPU" OFF)

set(FORERUN_XGRAMMAR_LIBRARY "" CACHE FILEPATH "The libxgrammar.a of another build folder, to save compiling it")

include(cmake/settings.cmake)

find_package(Threads REQUIRED)
forerun_folder(base Threads::Threads)
include(cmake/backends.cmake)

if(NOT FORERUN_BACKEND_ONLY)
  find_package(fmt REQUIRED)
  find_package(nlohmann_json REQUIRED)
  find_package(CLI11 REQUIRED)
  find_package(CURL REQUIRED)
  find_package(Boost 1.74 CONFIG REQUIRED)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(unicode REQUIRED IMPORTED_TARGET libpcre2-8>=10.40 libutf8proc)
  pkg_check_modules(libedit REQUIRED IMPORTED_TARGET libedit)
  pkg_check_modules(zip REQUIRED IMPORTED_TARGET libzip)
  pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
  include(cmake/xgrammar.cmake)

  # Lowest first: a folder includes only from those before it.
  forerun_folder(io forerun_base fmt::fmt nlohmann_json::nlohmann_json CURL::libcurl PkgConfig::zip)
  forerun_folder(text forerun_io PkgConfig::unicode xgrammar)
  file(GLOB jinja src/text/jinja/*.cc src/text/chat_template.cc)  # their private names do not mix
  set_source_files_properties(${jinja} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  forerun_folder(model forerun_io forerun_backend)
  forerun_folder(draft forerun_model)
  forerun_folder(schedule forerun_base)
  forerun_folder(engine forerun_text forerun_model forerun_draft forerun_schedule)
  forerun_folder(bench forerun_engine)
  forerun_folder(inspect forerun_engine)
  forerun_folder(server forerun_engine Boost::headers PkgConfig::prometheus)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/server/page.html)
  file(READ src/server/page.html page)
  file(CONFIGURE OUTPUT generated/page.inc CONTENT "R\"html(@page@)html\"" @ONLY)
  target_include_directories(forerun_server PRIVATE ${PROJECT_BINARY_DIR}/generated)

  file(GLOB sources CONFIGURE_DEPENDS src/cli/*.cc)
  add_executable(forerun ${sources})
  target_link_libraries(forerun forerun_bench forerun_inspect forerun_server CLI11::CLI11 PkgConfig::libedit)
  target_compile_definitions(forerun PRIVATE FORERUN_VERSION="${PROJECT_VERSION}")
  # `--draft auto` looks beside the command.
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/drafters ${CMAKE_BINARY_DIR}/drafters SYMBOLIC)
endif()

if(FORERUN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
