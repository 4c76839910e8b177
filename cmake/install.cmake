# What `cmake --install` gives: the command, and the shared library for find_package(forerun).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The drafters and the MPI module go beside the executable, where own_folder() finds them.
function(forerun_install_command folder)
  install(TARGETS forerun DESTINATION ${folder} ${ARGN})
  if(TARGET forerun_mpi)
    install(TARGETS forerun_mpi DESTINATION ${folder} ${ARGN})
  endif()
  install(DIRECTORY drafters DESTINATION ${folder} ${ARGN})
endfunction()

add_library(forerun_library SHARED $<TARGET_OBJECTS:forerun_engine>)
add_library(forerun::forerun ALIAS forerun_library)
target_link_libraries(forerun_library PRIVATE forerun_engine)
target_link_options(forerun_library PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_compile_features(forerun_library INTERFACE cxx_std_20)
target_include_directories(forerun_library INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(forerun_library PROPERTIES
  OUTPUT_NAME forerun EXPORT_NAME forerun LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)

set(home ${CMAKE_INSTALL_LIBDIR}/forerun)
forerun_install_command(${home})
file(RELATIVE_PATH command ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/forerun/forerun)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/link)
file(CREATE_LINK ${command} ${PROJECT_BINARY_DIR}/link/forerun SYMBOLIC)
install(FILES ${PROJECT_BINARY_DIR}/link/forerun DESTINATION ${CMAKE_INSTALL_BINDIR})

install(TARGETS forerun_library EXPORT forerun DESTINATION ${home})
install(DIRECTORY include/forerun DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT forerun NAMESPACE forerun:: FILE forerunConfig.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/forerun)
write_basic_package_version_file(forerunConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/forerunConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/forerun)
