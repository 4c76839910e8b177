#pragma once

#include "layers/mla_attention.h"
#include "models/config_fields.h"
#include "models/pre_norm_layer.h"

// What other families take from DeepSeek-V3.
namespace forerun {

using DeepSeekLayer = PreNormLayer<MlaAttention>;

MlaConfig read_mla(const Fields& fields, int hidden, bool has_indexer);
MoeConfig read_deepseek_v3_moe(const Fields& fields, int hidden);
// For each layer, whether it has an MLP in place of the MoE.
std::vector<bool> read_dense_layers(const Fields& fields, int layers);

// A decoder whose layers, the MTP layer included, have the config `sparse`. Dense layers drop its MoE, and
// edit(i, config) may change layer i further.
template <class Layer>
DecoderSpec deepseek_like_decoder(const Fields& fields, const DecoderConfig& c,
                                  const typename Layer::Config& sparse,
                                  const std::function<void(int, typename Layer::Config&)>& edit = {}) {
  const std::vector<bool> is_dense = read_dense_layers(fields, c.num_layers);
  std::vector layers(c.num_layers, sparse);
  for (int i = 0; i < c.num_layers; ++i) {
    if (is_dense[i]) layers[i].moe.reset();
    if (edit) edit(i, layers[i]);
  }
  DecoderSpec spec = decoder_of<Layer>(c, layers);
  spec.make_mtp_layer = Layer::mtp_maker(sparse);
  return spec;
}

}  // namespace forerun
