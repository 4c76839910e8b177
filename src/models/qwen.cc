// Qwen2 and MiMo: Llama with QKV biases. Qwen3: Llama with an RMSNorm on each query and key head. Qwen3 MoE:
// Qwen3 with experts in place of most MLPs. Qwen3-VL: either of the two with M-RoPE.
#include <nlohmann/json.hpp>

#include "models/llama.h"
#include "models/registry.h"

namespace forerun {
namespace {

int read_qwen_window(const Fields& fields) {
  const bool slides = fields.flag("use_sliding_window").value_or(false) && !fields.is_null("sliding_window");
  return slides ? fields.count("sliding_window", 4096) : 0;
}

// The dense families list their sliding layers, or else slide from max_window_layers on.
LlamaConfig read_dense_qwen(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 32768})");
  LlamaConfig c{read_decoder_config(fields)};
  const int window = read_qwen_window(fields);
  const Json* types = fields.find("layer_types");
  if (types != nullptr && (!types->is_array() || std::ssize(*types) != c.num_layers))
    fields.refuse("layer_types", "a list with num_hidden_layers entries");
  for (int i = 0; i < c.num_layers; ++i) {
    const bool slides = types != nullptr ? (*types)[i] != "full_attention"
                                         : i >= fields.integer("max_window_layers").value_or(28);
    if (types != nullptr && slides && ((*types)[i] != "sliding_attention" || window == 0))
      fields.refuse("layer_types",
                    "full_attention, or sliding_attention with use_sliding_window, in every entry");
    c.add_layer(read_gqa(fields, c, slides ? window : 0));
  }
  return c;
}

// Qwen3-VL's published files stack each expert's matrix as [input, output].
class TransposedExperts final : public TensorsView {
 public:
  using TensorsView::TensorsView;

  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    const MatrixShape transposed{shape.cols, shape.rows, shape.stacked};
    if (shape.stacked == 0 || shape.rows == shape.cols || shape_of(name) != transposed.dims())
      return stored_.matrix(name, shape);
    return transpose_each(stored_.matrix(name, transposed), transposed.rows);
  }
};

constexpr const char* kVlDefaults = R"({"max_position_embeddings": 128000, "rope_theta": 5e5})";
constexpr RopeSections kVlSections{20, 20};

DecoderSpec read_moe_layers(const ConfigFields& given, std::optional<RopeSections> sections) {
  const ConfigFields fields =
      given.with_defaults(R"({"max_position_embeddings": 32768, "num_local_experts": 128,
      "num_experts_per_tok": 8, "moe_intermediate_size": 768})");
  const DecoderConfig c = read_decoder_config(fields);
  GqaConfig attention = read_gqa(fields, c, read_qwen_window(fields));
  attention.qk_norm = c.norm;
  attention.rope.sections = sections;
  read_attention_bias(fields, attention);
  MoeConfig moe{
      read_routing(fields, fields.find("num_experts") != nullptr ? "num_experts" : "num_local_experts"),
      {c.hidden, read_size(fields, "moe_intermediate_size", kMaxExpertWidth)}};
  moe.routing.normalizes = fields.flag("norm_topk_prob").value_or(false);

  const LlamaLayerConfig sparse{c.norm, attention, {c.hidden, c.intermediate}, moe};
  std::vector layers(c.num_layers, sparse);
  for (int i = 0; i < c.num_layers; ++i) {
    if (is_dense_qwen_layer(fields, i)) layers[i].moe.reset();
  }
  DecoderSpec spec = decoder_of<LlamaLayer>(c, layers);
  spec.make_mtp_layer = LlamaLayer::mtp_maker(sparse);
  return spec;
}

}  // namespace

DecoderSpec read_qwen2(const ConfigFields& given) {
  LlamaConfig c = read_dense_qwen(given);
  for (LlamaLayerConfig& layer : c.layers) layer.attention.qkv_bias = true;
  return llama_decoder(c);
}

DecoderSpec read_mimo(const ConfigFields& given) {
  DecoderSpec spec = read_qwen2(given);
  spec.config.is_trainable = false;
  return spec;
}

LlamaConfig read_qwen3_config(const ConfigFields& given) {
  LlamaConfig c = read_dense_qwen(given.with_defaults(R"({"head_dim": 128})"));
  for (LlamaLayerConfig& layer : c.layers) {
    layer.attention.qk_norm = c.norm;
    read_attention_bias(given, layer.attention);
  }
  return c;
}

DecoderSpec read_qwen3(const ConfigFields& given) { return llama_decoder(read_qwen3_config(given)); }

bool is_dense_qwen_layer(const Fields& fields, int layer) {
  const Json dense = fields.json().value("mlp_only_layers", Json());
  return (layer + 1) % fields.count("decoder_sparse_step", 1) != 0 ||
         std::ranges::count(dense, Json(layer)) > 0;
}

DecoderSpec read_qwen3_moe(const ConfigFields& given) { return read_moe_layers(given, std::nullopt); }

DecoderSpec read_qwen3_vl(const ConfigFields& given) {
  LlamaConfig c = read_qwen3_config(given.with_defaults(kVlDefaults));
  for (LlamaLayerConfig& layer : c.layers)
    layer.attention.rope.sections = read_rope_sections(given, kVlSections);
  return decoder_of<LlamaLayer>(c, c.layers);
}

DecoderSpec read_qwen3_vl_moe(const ConfigFields& given) {
  DecoderSpec spec =
      read_moe_layers(given.with_defaults(kVlDefaults).with_defaults(R"({"norm_topk_prob": true})"),
                      read_rope_sections(given, kVlSections));
  spec.view_tensors = [](Tensors& stored) { return std::make_unique<TransposedExperts>(stored); };
  return spec;
}

}  // namespace forerun
