// Granite in GGUF.
#include <nlohmann/json.hpp>

#include "io/gguf/architectures.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

void add_granite_moe(const File&, const Fields& own, Json& config) {
  add_experts(own, config);
  config["embedding_multiplier"] = own.positive("embedding_scale");
  config["attention_multiplier"] = own.positive("attention.scale");
  config["residual_multiplier"] = own.positive("residual_scale");
  config["logits_scaling"] = own.positive("logit_scale");
}

}  // namespace

Architectures granite_architectures() {
  const Modules modules{{"block_sparse_moe.router.layer", "ffn_gate_inp"},
                        {"block_sparse_moe.input_linear", "ffn_gate_up_exps"},
                        {"block_sparse_moe.output_linear", "ffn_down_exps"}};
  return {{"granitemoe", "granitemoe", add_granite_moe, paired_rows, modules}};
}

}  // namespace forerun::gguf
