#include "base/option_error.h"
#include "python/bindings.h"

namespace forerun::python {
namespace {

void raise_as(const char* type, const std::exception& error) {
  py::set_error(py::module_::import("forerun.errors").attr(type),
                py::bytes(OptionText::of(error).with_arguments).attr("decode")("utf-8", "replace"));
}

}  // namespace
}  // namespace forerun::python

PYBIND11_MODULE(_core, module) {
  using namespace forerun::python;
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const forerun::PromptTooLong& error) {
      raise_as("PromptTooLong", error);
    } catch (const forerun::Error& error) {
      raise_as("Error", error);
    }
  });
  bind_engine(module);
  bind_ops(module);
}
