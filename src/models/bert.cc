#include "models/bert.h"

#include <nlohmann/json.hpp>

namespace forerun {

Bert::Layer::Layer(const Builder& b, const BertConfig& c)
    : attention(b / "attention", c.attention),
      attention_norm(b / "attention.output.LayerNorm", c.norm),
      mlp(b, c.mlp),
      mlp_norm(b / "output.LayerNorm", c.norm) {}

Bert::Bert(const Builder& b, const BertConfig& c)
    : words_(b, "embeddings.word_embeddings", c.vocabulary, c.vocabulary, c.hidden),
      embedding_norm_(b / "embeddings.LayerNorm", c.norm) {
  for (int i = 0; i < c.layers; ++i) layers_.emplace_back(b / "encoder.layer" / i, c);
  b.on_load([this, c](WeightLoader& loader) {
    const auto table = [&](const char* name, int rows) {
      return DeviceTable<float>{loader.upload(loader.array(name, {rows, c.hidden})).data, c.hidden};
    };
    positions_ = table("embeddings.position_embeddings.weight", c.positions);
    types_ = table("embeddings.token_type_embeddings.weight", c.token_types);
    for (const char* unused : {"embeddings.position_ids", "pooler.", "cls."}) loader.tensors().ignore(unused);
  });
}

void Bert::operator()(const Forward& f, DeviceSpan<int> token_types, Matrix states) const {
  f.fill_rope_tables(f.batch.rows);
  words_(f, states);
  f.enqueue(AddPositionsOp{f.batch.rows, token_types, positions_, types_, states});
  Matrix normed = embedding_norm_.replace(f, states);
  for (const Layer& layer : layers_) {
    layer.attention(f, normed, add_to(states));
    layer.mlp(f, layer.attention_norm.replace(f, states), add_to(states));
    normed = layer.mlp_norm.replace(f, states);
  }
}

BertConfig read_bert(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(R"({"vocab_size": 30522, "hidden_size": 768,
      "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072, "type_vocab_size": 2,
      "max_position_embeddings": 512, "layer_norm_eps": 1e-12})");
  if (fields.text("hidden_act").value_or("gelu") != "gelu") fields.refuse("hidden_act", "gelu");
  if (fields.text("position_embedding_type").value_or("absolute") != "absolute")
    fields.refuse("position_embedding_type", "absolute");
  if (fields.flag("is_decoder").value_or(false)) fields.refuse("is_decoder", "false");
  BertConfig c{.vocabulary = read_size(fields, "vocab_size", 1 << 20),
               .hidden = read_size(fields, "hidden_size", kMaxHidden),
               .layers = read_size(fields, "num_hidden_layers", 1024),
               .positions = read_size(fields, "max_position_embeddings", 1 << 15),
               .token_types = read_size(fields, "type_vocab_size", 1024)};
  const int heads = read_size(fields, "num_attention_heads", kMaxHeads);
  if (c.hidden % (2 * heads) != 0) fields.refuse("num_attention_heads", "a divisor of half the hidden_size");
  c.norm = {c.hidden, static_cast<float>(fields.positive("layer_norm_eps"))};
  c.attention = {
      .hidden = c.hidden,
      .heads = {heads, heads, c.hidden / heads},
      .rope = plain_rope(1, c.hidden / heads),
      .qkv_bias = true,
      .output_bias = true,
      .names = {.query = "self.query", .key = "self.key", .value = "self.value", .output = "output.dense"}};
  c.attention.rope.disable();
  c.mlp = {.hidden = c.hidden,
           .intermediate = read_size(fields, "intermediate_size", kMaxWidth),
           .gate = std::nullopt,
           .activation = ActivationOp::Function::kGelu,
           .bias = true,
           .names = {.up = "intermediate.dense", .down = "output.dense"}};
  return c;
}

}  // namespace forerun
