# forerun_backend: the reference and CPU back ends, and CUDA if FORERUN_CUDA is on. It needs no outside library.
set(backend ${FORERUN_ROOT}/src/backend)
file(GLOB sources CONFIGURE_DEPENDS ${backend}/reference/*.cc ${backend}/cpu/*.cc)
add_library(forerun_backend STATIC ${sources} ${backend}/cpu/isa/portable.cc)
target_link_libraries(forerun_backend PUBLIC forerun_base)

# Only this file is compiled with the flags that follow its name; the CPU is asked at run time.
function(forerun_instruction_set name)
  target_sources(forerun_backend PRIVATE ${backend}/cpu/isa/${name}.cc)
  set_source_files_properties(${backend}/cpu/isa/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  forerun_instruction_set(avx2 -mavx2 -mfma)
  forerun_instruction_set(avx512 -mavx512f -mavx512bw -mfma)
  forerun_instruction_set(avx512_bf16 -mavx512f -mavx512bw -mavx512bf16 -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  forerun_instruction_set(neon)
endif()

if(FORERUN_CUDA)
  enable_language(CUDA)
  file(GLOB sources CONFIGURE_DEPENDS ${backend}/cuda/*.cu)
  target_sources(forerun_backend PRIVATE ${sources})
  # Before 3.25.2, CMake knows neither sm_90a nor how to ask nvcc for C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set_target_properties(forerun_backend PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20)
  target_compile_options(forerun_backend PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--fmad=false;-lineinfo>")
else()
  target_sources(forerun_backend PRIVATE ${backend}/cuda/absent.cc)
endif()
