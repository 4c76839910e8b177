# The module forerun._core, and the package that a wheel holds: the command and all that it needs lie beside it.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/python/*.cc)
python_add_library(_core MODULE WITH_SOABI ${sources})
target_link_libraries(_core PRIVATE forerun_engine pybind11::headers)
set_target_properties(_core PROPERTIES CXX_VISIBILITY_PRESET hidden)
# It only passes calls on, and takes half as long to compile like this.
target_compile_options(_core PRIVATE -Og)
# PyTorch and the xgrammar package bring their own CUDA runtime, fmt and XGrammar into the process.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS _core DESTINATION forerun COMPONENT python EXCLUDE_FROM_ALL)
forerun_install_command(forerun COMPONENT python EXCLUDE_FROM_ALL)
