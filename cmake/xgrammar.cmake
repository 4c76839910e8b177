# The target xgrammar, from its source archive. Its own CMake file would turn on -Werror and link-time
# optimisation, and build the Python bindings.
include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()
FetchContent_Declare(xgrammar
  URL https://files.pythonhosted.org/packages/3a/2f/5bf8e8fa6619cff534932f79b0abc81a417d354bc5093252c1a6081d0a93/xgrammar-0.2.9.tar.gz
  URL_HASH SHA256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
  SOURCE_SUBDIR none)
FetchContent_MakeAvailable(xgrammar)

set(root ${xgrammar_SOURCE_DIR})
set(headers ${root}/include ${root}/3rdparty/dlpack/include)
if(FORERUN_XGRAMMAR_LIBRARY)
  add_library(xgrammar INTERFACE)
  target_link_libraries(xgrammar INTERFACE ${FORERUN_XGRAMMAR_LIBRARY})
  target_include_directories(xgrammar SYSTEM INTERFACE ${headers})
  return()
endif()
file(GLOB sources ${root}/cpp/*.cc ${root}/cpp/support/*.cc ${root}/cpp/converter_ext/*.cc)

function(forerun_mend file fault mend)
  file(READ ${root}/cpp/${file} text)
  string(FIND "${text}" "${fault}" first)
  string(FIND "${text}" "${fault}" last REVERSE)
  if(first EQUAL -1 OR NOT first EQUAL last)
    message(FATAL_ERROR "A patch does not fit ${root}/cpp/${file}, which must hold this text exactly once: ${fault}\n"
      "Use the XGrammar release that cmake/xgrammar.cmake names, or update the patch there.")
  endif()
  string(REPLACE "${fault}" "${mend}" text "${text}")
  file(CONFIGURE OUTPUT generated/${file} CONTENT "@text@" @ONLY)
  list(TRANSFORM sources REPLACE ".*/${file}" ${CMAKE_BINARY_DIR}/generated/${file})
  set(sources ${sources} PARENT_SCOPE)
endfunction()

# Makes XGrammar's compiler cancellable. src/text/grammar_gbnf.cc defines ThrowIfStopped().
forerun_mend(grammar_compiler.cc
  "add_task_adaptive_token_mask(cur_stack_element,"
  "void ThrowIfStopped(); ThrowIfStopped(); add_task_adaptive_token_mask(cur_stack_element,")
# XGrammar wrongly masks tokens that contain a rejected token. Only those that start with it should be.
forerun_mend(tokenizer_info.cc "token.find(prefix_stack.top().first)" "token.rfind(prefix_stack.top().first, 0)")

add_library(xgrammar STATIC ${sources})
target_include_directories(xgrammar SYSTEM PUBLIC ${headers} PRIVATE ${root}/cpp ${root}/3rdparty/picojson)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -w -O1)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 15)
