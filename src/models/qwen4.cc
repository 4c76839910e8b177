// Qwen4: Qwen3.5's layers, with gated hyper-connections in place of the norms, sparse attention in place of
// full attention, and in some layers an n-gram embedding.
#include <bit>
#include <nlohmann/json.hpp>

#include "layers/ngram_embedding.h"
#include "layers/sparse_gqa_attention.h"
#include "models/qwen3_5.h"
#include "models/registry.h"

namespace forerun {
namespace {

struct Qwen4Layer final : DecoderLayer {
  struct Config {
    StreamsConfig streams;
    SparseGqaConfig attention;
    MlpConfig mlp;
    std::optional<MoeConfig> moe;             // in place of the MLP
    std::optional<DeltaNetConfig> delta_net;  // in place of the attention
    std::optional<NgramConfig> ngrams;
  };

  std::unique_ptr<NgramEmbedding> ngrams;
  GatedHyperConnection around_attention;
  std::unique_ptr<Attention> attention;
  GatedHyperConnection around_mlp;
  std::unique_ptr<Sublayer> mlp;

  Qwen4Layer(const Builder& b, const Config& c)
      : ngrams(c.ngrams ? std::make_unique<NgramEmbedding>(b / "ple", *c.ngrams) : nullptr),
        around_attention(b / "attn_hyper_connection", c.streams, HyperConnection::Use::kAroundSublayer),
        attention(c.delta_net ? std::unique_ptr<Attention>(
                                    std::make_unique<GatedDeltaNet>(b / "linear_attn", *c.delta_net))
                              : std::make_unique<SparseGqaAttention>(b / "self_attn", c.attention)),
        around_mlp(b / "mlp_hyper_connection", c.streams, HyperConnection::Use::kAroundSublayer),
        mlp(make_mlp_or_moe(b / "mlp", c.mlp, c.moe)) {}

  void attend(const Forward& f, Matrix streams) const override {
    if (ngrams) (*ngrams)(f, streams);
    (*attention)(f, around_attention.read(f, streams), around_attention.branch(f, streams));
    around_attention.write(f, streams);
  }

  void feed_forward(const Forward& f, Matrix streams) const override {
    (*mlp)(f, around_mlp.read(f, streams), around_mlp.branch(f, streams));
    around_mlp.write(f, streams);
  }

  void store_kv(const Forward& f, Matrix streams) const override {
    attention->store_kv(f, around_attention.read(f, streams));
  }
};

SparseGqaConfig read_sparse_gqa(const Fields& fields, const DecoderConfig& decoder) {
  const SparseGqaConfig c{
      read_gated_attention(fields, decoder, 1), read_size(fields, "indexer_n_heads", kMaxHeads),
      read_size(fields, "indexer_head_dim", 1024), read_size(fields, "indexer_compress_ratio", 1024),
      read_size(fields, "indexer_budget", kMaxWidth)};
  if (fields.count("indexer_kv_heads", 1) != 1) fields.refuse("indexer_kv_heads", "1");
  if (!std::has_single_bit(static_cast<unsigned>(c.ratio)) || c.budget % c.ratio != 0)
    fields.refuse("indexer_compress_ratio", "a power of two that divides indexer_budget");
  if (c.index_head_dim < c.gqa.rotary_dim)
    fields.refuse("indexer_head_dim", "at least the width that RoPE rotates");
  return c;
}

NgramConfig read_ngrams(const Fields& fields, const StreamsConfig& streams) {
  const Json* eos = fields.find("eos_token_id");
  const std::optional<int> first_eos =
      eos == nullptr || eos->empty() ? std::nullopt : as_integer(eos->front());
  if (!first_eos) fields.refuse("eos_token_id", "a token id, at which n-grams start again");
  const NgramConfig c{streams,
                      read_size(fields, "ple_embed_dim", kMaxHidden, streams.norm.size),
                      read_size(fields, "ngram_size", kMaxNgram, 3),
                      read_size(fields, "heads_per_ngram", 64, 8),
                      read_size(fields, "ple_conv_kernel_size", kMaxShortConvSpan, 4),
                      read_size(fields, "make_ngram_vocab_size_divisible_by", kMaxWidth, 128),
                      *first_eos,
                      read_size(fields, "ngram_vocab_size_base", INT32_MAX, 20'000'000)};
  if (c.order < 2) fields.refuse("ngram_size", "at least 2");
  if (c.width % c.heads() != 0)
    fields.refuse("ple_embed_dim", "a multiple of (ngram_size - 1) * heads_per_ngram");
  if (c.taps < 2 || c.span() > kMaxShortConvSpan)
    fields.refuse("ple_conv_kernel_size", fmt::format("from 2 to {}", (kMaxShortConvSpan - 1) / c.order + 1));
  return c;
}

DecoderSpec read_qwen4_layers(const ConfigFields& given, bool is_moe) {
  const ConfigFields fields = given.with_alias("mtp_num_hidden_layers", "num_mtp_layers")
                                  .with_defaults(R"({"max_position_embeddings": 32768, "head_dim": 256,
      "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4})");
  DecoderConfig c = read_qwen35_decoder(fields);
  c.streams = read_streams(fields, "hc_count", c.hidden);
  c.has_final_norm = false;
  Qwen4Layer::Config sparse{{c.norm, c.streams, read_size(fields, "hc_lowrank", 4096, 320)},
                            read_sparse_gqa(fields, c),
                            {c.hidden, c.intermediate}};
  if (is_moe) sparse.moe = read_qwen35_moe(fields, c.hidden);
  DeltaNetConfig delta_net = read_delta_net(fields, c);
  const std::string gate = fields.text("output_gate_type").value_or("silu");
  if (gate != "silu" && gate != "sigmoid") fields.refuse("output_gate_type", "silu or sigmoid");
  delta_net.has_sigmoid_gate = gate == "sigmoid";

  const std::vector<std::string> types =
      read_layer_list(fields, "layer_types", c.num_layers,
                      {"linear_attention", "indexed_attention", "qwen_sparse_attention", "full_attention"});
  const Json with_ngrams = fields.json().value("ple_layer_ids", Json());  // counted from 1
  std::vector layers(c.num_layers, sparse);
  for (int i = 0; i < c.num_layers; ++i) {
    if (!types.empty() ? types[i] == "linear_attention"
                       : (i + 1) % fields.count("full_attention_interval", 4) != 0)
      layers[i].delta_net = delta_net;
    if (is_moe && std::ranges::count(with_ngrams, Json(i + 1)) > 0)
      layers[i].ngrams = read_ngrams(fields, sparse.streams);
  }
  DecoderSpec spec = decoder_of<Qwen4Layer>(c, layers);
  spec.make_mtp_layer = [sparse](const Builder& b, bool) { return std::make_unique<Qwen4Layer>(b, sparse); };
  spec.make_output_connection = [streams = sparse.streams](const Builder& b) {
    return std::make_unique<GatedHyperConnection>(b / "hyper_connection_mixer", streams,
                                                  HyperConnection::Use::kOutput);
  };
  return spec;
}

}  // namespace

DecoderSpec read_qwen4(const ConfigFields& given) {
  return read_qwen4_layers(given.with_defaults(R"({"indexer_n_heads": 16})"), false);
}

DecoderSpec read_qwen4_moe(const ConfigFields& given) {
  return read_qwen4_layers(
      given.with_defaults(R"({"intermediate_size": 1024, "num_experts": 512, "num_experts_per_tok": 10,
      "indexer_n_heads": 4})"),
      true);
}

}  // namespace forerun
