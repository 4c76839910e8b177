# Builds the module forerun._core, and installs it for a wheel, beside the command and all that it needs.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/python/*.cc)
python_add_library(_core MODULE WITH_SOABI ${sources})
target_link_libraries(_core PRIVATE forerun_engine pybind11::headers)
set_target_properties(_core PROPERTIES CXX_VISIBILITY_PRESET hidden)
# The module only forwards calls, and -Og halves its compile time.
target_compile_options(_core PRIVATE -Og)
# Hide our static libraries: PyTorch and the xgrammar package load their own CUDA runtime, fmt and XGrammar.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS _core DESTINATION forerun COMPONENT python EXCLUDE_FROM_ALL)
forerun_install_command(forerun COMPONENT python EXCLUDE_FROM_ALL)
