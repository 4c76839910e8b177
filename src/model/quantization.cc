#include "model/quantization.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace forerun {

bool read_quantization(const Fields& quantization, const std::string& source) {
  const std::string method = quantization.text("quant_method").value_or("");
  const std::string format = quantization.text("format").value_or("");
  if (method != "fp8" && method != "mxfp4" && method != "ascend" && method != "modelslim" &&
      (method != "compressed-tensors" ||
       (format != "int-quantized" && format != "float-quantized" && format != "naive-quantized"))) {
    fail(
        "{}: the model is quantised as {}, which is not supported; use its original, or a copy in FP8 or "
        "W8A8",
        source, quote(format.empty() ? method : method + ", " + format));
  }
  if (const Json* block = quantization.find("weight_block_size");
      block != nullptr && *block != Json{128, 128})
    quantization.refuse("weight_block_size", "[128, 128]");
  const Json groups = quantization.json().value("config_groups", Json());
  return std::any_of(groups.begin(), groups.end(), [](const Json& group) {
    return group.is_object() && group.value("input_activations", Json()).is_null();
  });
}

}  // namespace forerun
