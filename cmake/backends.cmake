# forerun_backend: the reference and CPU back ends, and CUDA if nvcc is there. It needs no outside library.
set(backend ${FORERUN_ROOT}/src/backend)
file(GLOB sources CONFIGURE_DEPENDS ${FORERUN_ROOT}/src/ops/*.cc ${backend}/*.cc ${backend}/reference/*.cc ${backend}/cpu/*.cc)
add_library(forerun_backend STATIC ${sources} ${backend}/cpu/isa/portable.cc)
target_link_libraries(forerun_backend PUBLIC forerun_base)
if(FORERUN_QUICK)
  target_compile_options(forerun_backend PRIVATE -O1)
endif()

# Compiles only cpu/isa/<name>.cc with the given flags. The CPU's features are checked at run time.
function(forerun_instruction_set name)
  target_sources(forerun_backend PRIVATE ${backend}/cpu/isa/${name}.cc)
  set_source_files_properties(${backend}/cpu/isa/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}" SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  forerun_instruction_set(avx2 -mavx2 -mfma)
  forerun_instruction_set(avx512 -mavx512f -mavx512bw -mfma)
  forerun_instruction_set(avx512_vnni -mavx512f -mavx512bw -mavx512vnni -mfma)
  forerun_instruction_set(avx512_bf16 -mavx512f -mavx512bw -mavx512vnni -mavx512bf16 -mfma)
  forerun_instruction_set(amx -mavx512f -mavx512bw -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8 -mfma)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  forerun_instruction_set(neon)
endif()

# GPUs other than Hopper run the sm_80 kernels: as binaries up to sm_89, and JIT-compiled from PTX after that.
set(hopper -gencode=arch=compute_90a,code=sm_90a)
set(ampere -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80)

# Checks that nvcc accepts the host compiler, since a refusal in enable_language() would be fatal.
function(forerun_try_nvcc works)
  # Use the same host compiler as enable_language() would.
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    set(host -ccbin=$ENV{CUDAHOSTCXX})
  elseif(CMAKE_CUDA_HOST_COMPILER)
    set(host -ccbin=${CMAKE_CUDA_HOST_COMPILER})
  endif()
  separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  set(trial ${CMAKE_BINARY_DIR}/CMakeFiles/trial.cu)
  file(WRITE ${trial} "#include <string>\n__global__ void kernel() {}\n")
  execute_process(COMMAND ${nvcc} ${host} ${flags} -std=c++20 ${hopper} -c ${trial} -o ${trial}.o
    RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(status EQUAL 0)
    set(${works} ON PARENT_SCOPE)
  else()
    message(WARNING "Building without CUDA: ${nvcc} cannot compile a trivial file. "
      "Name a host compiler that it supports in CUDAHOSTCXX, after `make clean`.\n${output}")
  endif()
endfunction()

function(forerun_cuda_folder folder)
  file(GLOB sources CONFIGURE_DEPENDS ${backend}/${folder}/*.cu)
  if(CMAKE_UNITY_BUILD)  # by hand: CMake's unity files would mix folders built for different GPUs
    list(JOIN sources "\"\n#include \"" lines)
    set(sources ${CMAKE_BINARY_DIR}/${folder}/Unity/all.cu)
    file(CONFIGURE OUTPUT ${sources} CONTENT "#include \"@lines@\"\n" @ONLY)
  endif()
  target_sources(forerun_backend PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "${ARGN}" SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

find_program(nvcc nvcc PATHS /usr/local/cuda/bin)
if(nvcc AND FORERUN_CUDA AND NOT FORERUN_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE about)
  string(REGEX MATCH "release ([0-9.]+)" release "${about}")
  if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.5)
    forerun_try_nvcc(with_cuda)
  else()
    message(WARNING "Building without CUDA: ${nvcc} is ${release}, and 12.5 or later is needed")
  endif()
endif()

if(with_cuda)
  set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "The CUDA compiler")
  enable_language(CUDA)
  forerun_cuda_folder(cuda ${hopper} ${ampere})
  forerun_cuda_folder(cuda/host ${hopper} ${ampere})
  forerun_cuda_folder(cuda/hopper ${hopper})
  forerun_cuda_folder(cuda/ampere ${ampere})
  # Before 3.25.2, CMake knows neither sm_90a nor how to ask nvcc for C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set_target_properties(forerun_backend PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20)
  target_compile_options(forerun_backend PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")
else()
  target_sources(forerun_backend PRIVATE ${backend}/cuda/absent.cc)
endif()
