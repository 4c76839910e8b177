#pragma once

#include <deque>

#include "layers/layer_norm.h"
#include "layers/mlp.h"
#include "models/config_fields.h"

namespace forerun {

struct BertConfig {
  int vocabulary = 0;
  int hidden = 0;
  int layers = 0;
  int positions = 0;
  int token_types = 0;
  NormConfig norm;
  GqaConfig attention;
  MlpConfig mlp;
};

BertConfig read_bert(const ConfigFields& given);

// The BERT encoder: learnt positions, bidirectional attention, and a LayerNorm after each residual.
class Bert {
 public:
  Bert(const Builder& b, const BertConfig& config);

  // Leaves each row's final state in `states`. `f.visible` must let each row see its whole text.
  void operator()(const Forward& f, DeviceSpan<int> token_types, Matrix states) const;

 private:
  struct Layer {
    Layer(const Builder& b, const BertConfig& c);

    GqaAttention attention;
    LayerNorm attention_norm;
    Mlp mlp;
    LayerNorm mlp_norm;
  };

  Embedding words_;
  DeviceTable<float> positions_;
  DeviceTable<float> types_;
  LayerNorm embedding_norm_;
  std::deque<Layer> layers_;
};

}  // namespace forerun
