#include "load/formats.h"

#include "base/fail.h"
#include "load/importance.h"

namespace forerun {
namespace {

Precision precision_named(const char* flag, const std::string& name) {
  if (name == "none") return Precision::kBf16;
  if (name == "int8") return Precision::kInt8;
  if (name == "int4") return Precision::kInt4;
  if (name == "fp8") return Precision::kFp8;
  fail("{} is \"{}\", but must be none, int8, int4 or fp8", OptionText(flag), name);
}

Precision precision_on(const Backend& backend, const char* flag, const std::string& name) {
  const Precision precision = precision_named(flag, name);
  if (precision == Precision::kFp8 && !backend.traits().has_fp8)
    fail("{} fp8 needs a Hopper GPU or a CPU, and this is {}; use int8", OptionText(flag),
         backend.traits().detail);
  return precision;
}

}  // namespace

void check_formats(const EngineOptions& options) {
  precision_named("--quant", options.quant);
  if (options.draft_quant != "auto") precision_named("--draft-quant", options.draft_quant);
  const std::string& kv = options.kv_cache_dtype;
  if (kv != "auto" && kv != "bf16" && kv != "bfloat16" && kv != "int8")
    fail("--kv-cache-dtype is \"{}\", but must be auto, bf16 or, for 8 bits, int8", kv);
}

// The embedding and the LM head keep 8 bits: the head decides the logits directly, and is usually small.
ModelOptions target_options(const EngineOptions& options, const Backend& backend, Ranks* ranks) {
  const Precision precision = precision_on(backend, "--quant", options.quant);
  return {.precision = precision,
          .tables = precision == Precision::kBf16 ? precision : Precision::kInt8,
          .ranks = ranks,
          .int8_kv = options.kv_cache_dtype == "int8",
          .frees_windows = true,
          .context = options.max_model_len,
          .measure_importances = precision == Precision::kInt4 ? measure_importances : nullptr};
}

Precision self_precision(const EngineOptions& options, const Backend& backend) {
  return options.draft_quant == "auto" ? Precision::kInt4 : drafter_precision(options, backend);
}

Precision drafter_precision(const EngineOptions& options, const Backend& backend) {
  if (options.draft_quant != "auto") return precision_on(backend, "--draft-quant", options.draft_quant);
  return options.quant == "none" ? backend.traits().drafters
                                 : precision_on(backend, "--quant", options.quant);
}

}  // namespace forerun
