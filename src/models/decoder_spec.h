#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "layers/hyper_connection.h"

// What a model family gives the engine: the sizes that all decoders have, and a way to build its layers.
namespace forerun {

class DecoderLayer {
 public:
  virtual ~DecoderLayer() = default;

  // A layer has two halves, which each add to `residual`. In a target model, feed_forward() must treat rows
  // independently: in the last layer it may get only the logit rows.
  virtual void attend(const Forward& f, Matrix residual) const = 0;
  virtual void feed_forward(const Forward& f, Matrix residual) const = 0;
  void forward(const Forward& f, Matrix residual) const {
    attend(f, residual);
    feed_forward(f, residual);
  }

  // Only writes the rows' KV. A drafter's last layer needs this.
  virtual void store_kv(const Forward& /*f*/, Matrix /*residual*/) const { FORERUN_CHECK(false); }
};

using DecoderLayers = std::vector<std::unique_ptr<DecoderLayer>>;

// The sizes that all families have, and the settings of the embedding, final norm and head.
struct DecoderConfig {
  int vocabulary = 0;
  int hidden = 0;
  int intermediate = 0;  // of a dense MLP
  int num_layers = 0;
  int max_length = 0;
  NormConfig norm;
  int streams = 1;                 // of the residual; more than one with hyper-connections
  bool rereads_embedding = false;  // the first layer of every pipeline stage needs Forward::embedded
  bool has_final_norm = true;
  bool tied_head = false;
  float embedding_scale = 1;
  float logit_scale = 1;
  float logit_softcap = 0;     // 0 for none
  bool widens_bytes = false;   // see WeightOptions
  bool announces_mtp = false;  // the config says that the files have an MTP layer
  bool is_trainable = false;   // `forerun train` knows the family

  int residual_width() const { return streams * hidden; }
};

// All that code outside src/models/ knows of a model's shape.
struct ModelInfo : DecoderConfig, LayerStats {
  std::int64_t head_parameters() const { return std::int64_t{vocabulary} * hidden; }
  // The bytes of weights that a decode step reads, if they are in bf16.
  double step_bytes() const { return 2.0 * static_cast<double>(active_parameters() + head_parameters()); }
  std::string describe() const;
};

struct TowerConfig;

struct DecoderSpec {
  DecoderConfig config;
  // Builds those from BuildOptions::first_layer to end_layer. `b` has no prefix of tensor names.
  std::function<DecoderLayers(const Builder& b)> make_layers;
  // Builds a multi-token prediction (MTP) layer. Empty if the family has none.
  std::function<std::unique_ptr<DecoderLayer>(const Builder& b, bool is_moe)> make_mtp_layer;
  // For a family whose tensors are not laid out as the layers expect.
  std::function<std::unique_ptr<Tensors>(Tensors& stored)> view_tensors;
  // With several streams: builds what reads them after the last layer, of the model or of its MTP drafter.
  std::function<std::unique_ptr<HyperConnection>(const Builder& b)> make_output_connection;
  // Set by the engine if the model is to read images.
  std::shared_ptr<const TowerConfig> tower;

  // Describes the whole model by building its layers, without loading them.
  ModelInfo info(const BuildOptions& options = {}) const;
};

using LayerMaker = std::function<std::unique_ptr<DecoderLayer>(const Builder& b)>;

template <class Layer>
LayerMaker maker_of(typename Layer::Config config) {
  return [config = std::move(config)](const Builder& b) { return std::make_unique<Layer>(b, config); };
}

// A decoder whose layers may be of several kinds.
DecoderSpec decoder_of(const DecoderConfig& config, std::vector<LayerMaker> layers);

// A decoder with a `Layer(builder, config)` for each of `layers`.
template <class Layer>
DecoderSpec decoder_of(const DecoderConfig& config, const std::vector<typename Layer::Config>& layers) {
  std::vector<LayerMaker> makers;
  makers.reserve(layers.size());
  for (const auto& layer : layers) makers.push_back(maker_of<Layer>(layer));
  return decoder_of(config, std::move(makers));
}

}  // namespace forerun
