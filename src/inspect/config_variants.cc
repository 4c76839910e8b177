#include "inspect/config_variants.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

namespace forerun {
namespace {

template <class Config>
struct Variants {
  const DrafterFolder& folder;
  const Config& config;
  ConfigVariants all;

  Config& add(std::string change) {
    return std::get<Config>(all.emplace_back(std::move(change), folder).second.config);
  }

  void flip(bool Config::* flag, const char* key, bool inverted = false) {
    add(fmt::format("{} {}", key, config.*flag == inverted)).*flag ^= true;
  }

  void shift_aux_layers(const ModelInfo& target) {
    for (const int shift : {-1, 1}) {
      std::vector<int> ids = config.aux_layers;
      for (int& id : ids) id += shift;
      if (std::ranges::min(ids) < 0 || std::ranges::max(ids) > target.num_layers) continue;
      add(fmt::format("the hidden states after {} layers (add {} to its layer ids)", fmt::join(ids, ", "),
                      shift))
          .aux_layers = ids;
    }
  }

  void change_rope(const ModelInfo& target) {
    for (const double base :
         std::set{10'000.0, target.attention.empty() ? 10'000.0 : target.attention[0].rope_base}) {
      if (base == config.shape.layers[0].attention.rope.base) continue;
      for (LlamaLayerConfig& layer : add(fmt::format("RoPE base {} (set rope_theta)", base)).shape.layers)
        layer.attention.rope = plain_rope(base, layer.attention.heads.head_dim);
    }
  }
};

}  // namespace

ConfigVariants config_variants(const DrafterFolder& folder, const ModelInfo& target) {
  if (const auto* block = std::get_if<BlockConfig>(&folder.config)) {
    Variants<BlockConfig> variants{folder, *block};
    variants.shift_aux_layers(target);
    variants.change_rope(target);
    variants.flip(&BlockConfig::interleaved_rope, "rope_is_neox_style", true);
    if (block->size > 1) variants.flip(&BlockConfig::shifted, "sample_from_anchor");
    return variants.all;
  }
  Variants<EagleConfig> variants{folder, std::get<EagleConfig>(folder.config)};
  if (variants.config.mtp) {
    variants.add("the token and the state in the other order").state_first ^= true;
    return variants.all;
  }
  if (variants.config.fuses_aux) variants.shift_aux_layers(target);
  variants.change_rope(target);
  if (variants.config.version == 3) {
    variants.flip(&EagleConfig::norm_before_residual, "norm_before_residual");
    variants.flip(&EagleConfig::norm_output, "norm_output");
  }
  return variants.all;
}

}  // namespace forerun
