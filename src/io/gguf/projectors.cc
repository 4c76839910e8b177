// The vision towers in mmproj files. Settings that GGUF does not store have the published models' values.
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/gguf/metadata.h"
#include "io/gguf/mmproj.h"

namespace forerun::gguf {
namespace {

enum Resample : int { kLanczos = 1, kBilinear = 2, kBicubic = 3 };  // as Pillow numbers them

// The size of one of a tensor's dimensions, counted from the innermost.
std::int64_t dimension_of(const File& file, const std::string& name, std::size_t inward) {
  const Tensor* tensor = file.find(name);
  if (tensor == nullptr || tensor->shape.size() <= inward)
    fail("{} lacks the matrix {}; download or convert it again", file.name(), name);
  return tensor->shape.rbegin()[static_cast<std::ptrdiff_t>(inward)];
}

// A side of a square of patches or pixels. The limit keeps products of such sides within an int.
int side_of(const Fields& own, const char* key, std::optional<int> otherwise = {}) {
  constexpr int kLongestSide = 1 << 13;
  const int side = own.count(key, otherwise);
  if (side > kLongestSide) own.refuse(key, fmt::format("at most {}", kLongestSide));
  return side;
}

void add_encoder(const Fields& own, Json& vision) {
  vision.update({{"hidden_size", own.count("embedding_length")},
                 {"intermediate_size", own.count("feed_forward_length")},
                 {"num_hidden_layers", own.count("block_count")},
                 {"num_attention_heads", own.count("attention.head_count")}});
}

// The first converters gave SigLIP's fc1 the name ffn_down, and its fc2 the name ffn_up.
bool has_swapped_mlp(const File& file, const Json& vision) {
  return dimension_of(file, "v.blk.0.ffn_up.weight", 0) != vision["hidden_size"];
}

// For SmolVLM2, feed_forward_length may hold the converter's default, so the MLP's width comes from a tensor.
void add_siglip(const File& file, const Fields& own, Json& vision) {
  add_encoder(own, vision);
  vision.update({{"intermediate_size",
                  dimension_of(file, "v.blk.0.ffn_up.weight", has_swapped_mlp(file, vision) ? 0 : 1)},
                 {"image_size", side_of(own, "image_size")},
                 {"layer_norm_eps", own.positive("attention.layer_norm_epsilon")}});
}

void adjust_siglip(const File& file, const Json& vision, TowerTensor& tensor) {
  if (!has_swapped_mlp(file, vision)) return;
  std::string& name = tensor.names[0];
  for (const auto& [usual, early] :
       {std::pair<std::string_view, const char*>{".ffn_up.", ".ffn_down."}, {".ffn_down.", ".ffn_up."}}) {
    if (const std::size_t at = name.find(usual); at != std::string::npos) {
      name.replace(at, usual.size(), early);
      return;
    }
  }
}

Modules siglip_modules(const std::string& tower, const Modules& projector) {
  return joined(projector, {{tower + "embeddings.patch_embedding", "v.patch_embd"},
                            {tower + "embeddings.position_embedding", "v.position_embd"},
                            {tower + "post_layernorm", "v.post_ln"},
                            {"layer_norm1", "ln1"},
                            {"self_attn.q_proj", "attn_q"},
                            {"self_attn.k_proj", "attn_k"},
                            {"self_attn.v_proj", "attn_v"},
                            {"self_attn.out_proj", "attn_out"},
                            {"layer_norm2", "ln2"},
                            {"mlp.fc1", "ffn_up"},
                            {"mlp.fc2", "ffn_down"}});
}

// Early files lack preproc_image_size. Their models scale a picture to four tiles on its longest edge.
void add_idefics3(const File& file, const Fields& own, TowerSettings settings) {
  add_siglip(file, own, settings.vision);
  const int tile = settings.vision["image_size"];
  settings.config["scale_factor"] = side_of(own, "projector.scale_factor");
  settings.processor.update({{"resample", kLanczos},
                             {"max_image_size", {{"longest_edge", tile}}},
                             {"size", {{"longest_edge", own.count("preproc_image_size", 4 * tile)}}}});
}

Projector idefics3_projector() {
  return {
      "idefics3",
      {{"llama", "idefics3"}},
      add_idefics3,
      "model.vision_model.encoder.layers.",
      siglip_modules("model.vision_model.", {{"model.connector.modality_projection.proj", "mm.model.fc"}}),
      adjust_siglip};
}

void add_gemma3_tower(const File& file, const Fields& own, TowerSettings settings) {
  add_siglip(file, own, settings.vision);
  const int edge = settings.vision["image_size"];
  const int patches = edge / own.count("patch_size");
  const int pooled = side_of(own, "projector.scale_factor", 4);
  if (patches % pooled != 0)
    own.refuse("projector.scale_factor", fmt::format("a divisor of the {} patches on an edge", patches));
  settings.config["mm_tokens_per_image"] = (patches / pooled) * (patches / pooled);
  settings.processor.update({{"resample", kBilinear}, {"size", {{"height", edge}, {"width", edge}}}});
}

// GGUF stores the 1 + w by which the projector's norm scales.
void adjust_gemma3_tower(const File& file, const Json& vision, TowerTensor& tensor) {
  adjust_siglip(file, vision, tensor);
  if (tensor.names[0] == "mm.soft_emb_norm.weight") tensor.offset = 1;
}

Projector gemma3_projector() {
  return {"gemma3",
          {{"gemma3", "gemma3"}},
          add_gemma3_tower,
          "model.vision_tower.encoder.layers.",
          siglip_modules(
              "model.vision_tower.",
              {{"model.multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm"},
               {"model.multi_modal_projector.mm_input_projection_weight", "mm.input_projection.weight"}}),
          adjust_gemma3_tower};
}

void add_qwen3vl_tower(const File& file, const Fields& own, TowerSettings settings) {
  const std::vector<double> flags = file.numbers("clip.vision.is_deepstack_layers");
  if (!flags.empty() && std::ssize(flags) != own.count("block_count"))
    own.refuse("is_deepstack_layers", "a flag for each layer");
  std::vector<int> deepstack;
  for (int layer = 0; layer < std::ssize(flags); ++layer) {
    if (flags[layer] != 0) deepstack.push_back(layer);
  }
  const int merge = side_of(own, "spatial_merge_size", 2);
  settings.vision.update({{"hidden_size", own.count("embedding_length")},
                          {"intermediate_size", own.count("feed_forward_length")},
                          {"depth", own.count("block_count")},
                          {"num_heads", own.count("attention.head_count")},
                          {"out_hidden_size", own.count("projection_dim")},
                          {"num_position_embeddings", dimension_of(file, "v.position_embd.weight", 1)},
                          {"spatial_merge_size", merge},
                          {"temporal_patch_size", 2},
                          {"deepstack_visual_indexes", deepstack}});
  settings.processor.update({{"resample", kBicubic},
                             {"patch_size", own.count("patch_size")},
                             {"merge_size", merge},
                             {"temporal_patch_size", 2},
                             {"size",
                              {{"shortest_edge", own.count("image_min_pixels", 1 << 16)},
                               {"longest_edge", own.count("image_max_pixels", 1 << 24)}}}});
}

// The patch convolution, [out, channel, time, row, column], is stored as one tensor for each time step.
void adjust_qwen3vl_tower(const File&, const Json& vision, TowerTensor& tensor) {
  if (tensor.names[0] != "v.patch_embd.weight") return;
  const std::int64_t hidden = vision["hidden_size"];
  const std::int64_t patch = vision["patch_size"];
  tensor = {{"v.patch_embd.weight", "v.patch_embd.weight.1"},
            {hidden, 3, patch, patch},
            {2, hidden * 3, patch * patch}};
}

Projector qwen3vl_projector() {
  return {"qwen3vl_merger",
          {{"qwen3vl", "qwen3_vl"},
           {"qwen3vlmoe", "qwen3_vl_moe"},
           {"qwen35", "qwen3_5"},
           {"qwen35moe", "qwen3_5_moe"}},
          add_qwen3vl_tower,
          "model.visual.blocks.",
          {{"model.visual.patch_embed.proj", "v.patch_embd"},
           {"model.visual.pos_embed", "v.position_embd"},
           {"model.visual.merger.norm", "v.post_ln"},
           {"model.visual.merger.linear_fc1", "mm.0"},
           {"model.visual.merger.linear_fc2", "mm.2"},
           {"norm1", "ln1"},
           {"attn.qkv", "attn_qkv"},
           {"attn.proj", "attn_out"},
           {"norm2", "ln2"},
           {"mlp.linear_fc1", "ffn_up"},
           {"mlp.linear_fc2", "ffn_down"},
           // Those of a deepstack merger.
           {"norm", "norm"},
           {"linear_fc1", "fc1"},
           {"linear_fc2", "fc2"}},
          adjust_qwen3vl_tower};
}

void add_gemma4_pictures(const Fields& own, TowerSettings settings) {
  const Json patches{{"patch_size", side_of(own, "patch_size")},
                     {"pooling_kernel_size", side_of(own, "projector.scale_factor", 3)}};
  settings.vision.update(patches);
  settings.vision["rms_norm_eps"] = own.positive("attention.layer_norm_epsilon");
  settings.processor = patches;  // Gemma 4 ignores image_mean and image_std
  settings.processor.update({{"resample", kBicubic}, {"do_normalize", false}, {"max_soft_tokens", 280}});
}

void add_gemma4_tower(const File& file, const Fields& own, TowerSettings settings) {
  add_gemma4_pictures(own, settings);
  add_encoder(own, settings.vision);
  const std::int64_t head_dim = dimension_of(file, "v.blk.0.attn_q_norm.weight", 0);
  settings.vision.update({{"head_dim", head_dim},
                          {"num_key_value_heads", dimension_of(file, "v.blk.0.attn_k.weight", 1) / head_dim},
                          {"position_embedding_size", dimension_of(file, "v.position_embd.weight", 1)},
                          {"use_clipped_linears", file.find("v.blk.0.attn_q.input_max") != nullptr},
                          {"standardize", file.find("v.std_bias") != nullptr}});
}

// GGUF orders a patch's values by channel first, and Gemma 4 by channel last.
void adjust_gemma4_tower(const File&, const Json& vision, TowerTensor& tensor) {
  if (tensor.names[0] != "v.patch_embd.weight") return;
  const std::int64_t patch = vision["patch_size"];
  tensor.shape = {vision["hidden_size"], 3, patch, patch};
  tensor.axes = {3, patch * patch};
}

Projector gemma4_projector() {
  Modules modules{{"model.vision_tower.patch_embedder.input_proj", "v.patch_embd"},
                  {"model.vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight"},
                  {"model.vision_tower.std_bias", "v.std_bias"},
                  {"model.vision_tower.std_scale", "v.std_scale"},
                  {"model.embed_vision.embedding_projection", "mm.input_projection"},
                  {"input_layernorm", "ln1"},
                  {"self_attn.q_norm", "attn_q_norm"},
                  {"self_attn.k_norm", "attn_k_norm"},
                  {"post_attention_layernorm", "attn_post_norm"},
                  {"pre_feedforward_layernorm", "ln2"},
                  {"post_feedforward_layernorm", "ffn_post_norm"}};
  // A clipped linear has its bounds itself, and its weight in the submodule `linear`.
  modules.merge(combined({{"self_attn.q_proj", "attn_q"},
                          {"self_attn.k_proj", "attn_k"},
                          {"self_attn.v_proj", "attn_v"},
                          {"self_attn.o_proj", "attn_out"},
                          {"mlp.gate_proj", "ffn_gate"},
                          {"mlp.up_proj", "ffn_up"},
                          {"mlp.down_proj", "ffn_down"}},
                         {{"", ""}, {".linear", ""}}));
  return {"gemma4v", {{"gemma4", "gemma4"}}, add_gemma4_tower, "model.vision_tower.encoder.layers.",
          modules,   adjust_gemma4_tower};
}

void add_gemma4_unified(const File& file, const Fields& own, TowerSettings settings) {
  add_gemma4_pictures(own, settings);
  settings.vision.update({{"mm_embed_dim", own.count("embedding_length")},
                          {"output_proj_dims", own.count("embedding_length")},
                          {"mm_posemb_size", dimension_of(file, "v.position_embd.weight", 1)}});
}

// A patch's values have their channel first, and the two position tables are stored one after the other.
void adjust_gemma4_unified(const File&, const Json& vision, TowerTensor& tensor) {
  const std::string& name = tensor.names[0];
  if (name == "v.position_embd.weight") {
    tensor.shape = {2, vision["mm_posemb_size"], vision["mm_embed_dim"]};
    tensor.axes = {2, tensor.shape[1], tensor.shape[2]};
  } else if (name == "v.patch_embd.weight" || name.starts_with("v.patch_norm.1.")) {
    tensor.axes = {3, tensor.shape.back() / 3};
  }
}

Projector gemma4_unified_projector() {
  return {"gemma4uv",
          {{"gemma4", "gemma4_unified"}},
          add_gemma4_unified,
          "",
          combined({{"model.embed_vision.", ""}}, {{"patch_ln1", "v.patch_norm.1"},
                                                   {"patch_dense", "v.patch_embd"},
                                                   {"patch_ln2", "v.patch_norm.2"},
                                                   {"pos_embedding", "v.position_embd.weight"},
                                                   {"pos_norm", "v.patch_norm.3"},
                                                   {"embedding_projection", "mm.input_projection"}}),
          adjust_gemma4_unified};
}

void add_pixtral(const File& file, const Fields& own, TowerSettings settings) {
  if (file.find("mm.patch_merger.weight") == nullptr)
    fail(
        "{} has no patch merger, like Pixtral 12B's tower, which is not supported; use Mistral Small 3.1 or "
        "later",
        file.name());
  const Fields metadata = file.metadata();
  const bool is_silu = metadata.flag("clip.use_silu").value_or(false);
  if (is_silu == metadata.flag("clip.use_gelu").value_or(false))
    metadata.refuse("clip.use_silu", "true, unless clip.use_gelu is");
  const int edge = side_of(own, "image_size");
  add_encoder(own, settings.vision);
  settings.vision.update(
      {{"image_size", edge},
       {"head_dim", own.count("embedding_length") / own.count("attention.head_count")},
       {"hidden_act", is_silu ? "silu" : "gelu"},
       {"rope_parameters", {{"rope_theta", metadata.positive("clip.rope.freq_base", 10'000)}}}});
  settings.config.update({{"spatial_merge_size", side_of(own, "spatial_merge_size")},
                          {"multimodal_projector_bias", file.find("mm.1.bias") != nullptr}});
  settings.processor.update({{"resample", kBicubic},
                             {"patch_size", own.count("patch_size")},
                             {"size", {{"longest_edge", own.count("preproc_image_size", edge)}}}});
}

// As in Llama, GGUF interleaves the two halves of each head's Q and K rows.
void adjust_pixtral(const File&, const Json& vision, TowerTensor& tensor) {
  if (tensor.names[0].ends_with(".attn_q.weight") || tensor.names[0].ends_with(".attn_k.weight"))
    tensor.axes = {vision["head_dim"].get<int>() / 2, 2, tensor.shape.back()};
}

Projector pixtral_projector() {
  return {"pixtral",
          {{"llama", "mistral3"}, {"mistral3", "mistral3"}},
          add_pixtral,
          "model.vision_tower.transformer.layers.",
          {{"model.vision_tower.patch_conv", "v.patch_embd"},
           {"model.vision_tower.ln_pre", "v.pre_ln"},
           {"model.multi_modal_projector.norm", "mm.input_norm"},
           {"model.multi_modal_projector.patch_merger.merging_layer", "mm.patch_merger"},
           {"model.multi_modal_projector.linear_1", "mm.1"},
           {"model.multi_modal_projector.linear_2", "mm.2"},
           {"attention_norm", "ln1"},
           {"attention.q_proj", "attn_q"},
           {"attention.k_proj", "attn_k"},
           {"attention.v_proj", "attn_v"},
           {"attention.o_proj", "attn_out"},
           {"ffn_norm", "ln2"},
           {"feed_forward.gate_proj", "ffn_gate"},
           {"feed_forward.up_proj", "ffn_up"},
           {"feed_forward.down_proj", "ffn_down"}},
          adjust_pixtral};
}

}  // namespace

const std::vector<Projector>& projectors() {
  static const std::vector known{idefics3_projector(), qwen3vl_projector(),        gemma3_projector(),
                                 gemma4_projector(),   gemma4_unified_projector(), pixtral_projector()};
  return known;
}

}  // namespace forerun::gguf
