cmake_minimum_required(VERSION 3.22)
project(forerun VERSION 0.1.0 LANGUAGES CXX)

option(FORERUN_TESTS "Build the tests" ON)
option(FORERUN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

include(cmake/settings.cmake)

find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(CURL REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(unicode REQUIRED IMPORTED_TARGET libpcre2-8 libutf8proc)

# Lowest first: a folder includes only from those before it.
forerun_folder(base fmt::fmt)
forerun_folder(io forerun_base nlohmann_json::nlohmann_json CURL::libcurl)
forerun_folder(text forerun_io PkgConfig::unicode)

if(FORERUN_TESTS)
  add_subdirectory(tests)
endif()
