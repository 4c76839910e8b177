#include "io/gguf/tensor_map.h"

#include <fmt/core.h>

#include <array>

#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

const Modules kCommonModules{{"model.embed_tokens", "token_embd"},
                             {"model.norm", "output_norm"},
                             {"lm_head", "output"},
                             {"input_layernorm", "attn_norm"},
                             {"self_attn.q_proj", "attn_q"},
                             {"self_attn.k_proj", "attn_k"},
                             {"self_attn.v_proj", "attn_v"},
                             {"self_attn.o_proj", "attn_output"},
                             {"self_attn.q_norm", "attn_q_norm"},
                             {"self_attn.k_norm", "attn_k_norm"},
                             {"post_attention_layernorm", "ffn_norm"},
                             {"mlp.gate_proj", "ffn_gate"},
                             {"mlp.up_proj", "ffn_up"},
                             {"mlp.down_proj", "ffn_down"},
                             {"mlp.gate", "ffn_gate_inp"},
                             {"mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
                             {"mlp.experts.down_proj", "ffn_down_exps.weight"},
                             // An MTP layer follows the last one, as in DeepSeek's safetensors.
                             {"enorm", "nextn.enorm"},
                             {"hnorm", "nextn.hnorm"},
                             {"eh_proj", "nextn.eh_proj"},
                             {"embed_tokens", "nextn.embed_tokens"},
                             {"shared_head.norm", "nextn.shared_head_norm"},
                             {"shared_head.head", "nextn.shared_head_head"}};

constexpr TwoParts kGateAndUp{"ffn_gate_up", "ffn_gate", "ffn_up"};

// Recent files of Qwen3.5 and Qwen4 have these merged matrices.
constexpr auto kMerges = std::to_array<TwoParts>({{"attn_qkv_gate", "attn_qkv", "attn_gate"},
                                                  {"ssm_beta_alpha", "ssm_beta", "ssm_alpha"},
                                                  {"hc_attn_down_inject", "hc_attn_down", "hc_attn_inject"},
                                                  {"hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject"}});

}  // namespace

std::pair<std::string, std::string> block_and_rest(const std::string& name) {
  constexpr std::string_view kLayers = "model.layers.";
  if (!name.starts_with(kLayers)) return {"", name};
  const std::size_t end = name.find('.', kLayers.size()) + 1;
  return {"blk." + name.substr(kLayers.size(), end - kLayers.size()), name.substr(end)};
}

TensorMap::TensorMap(const File& file)
    : file_(file),
      architecture_(architecture_of(file)),
      modules_(joined(kCommonModules, architecture_.modules)) {
  if (!has_tensor_ending(file, ".ffn_gate_inp.weight"))
    modules_ = joined(modules_, architecture_.dense_modules);
}

std::string TensorMap::translated(const std::string& name) const {
  const auto [block, rest] = block_and_rest(name);
  const Modules& outside = architecture_.outside_blocks;
  if (const auto found = outside.find(rest); found != outside.end()) return found->second;
  if (const auto whole = modules_.find(rest); whole != modules_.end()) return block + whole->second;
  if (!rest.ends_with(".weight") && !rest.ends_with(".bias")) return name;
  const std::size_t end = rest.rfind('.');
  const auto module = modules_.find(rest.substr(0, end));
  return module == modules_.end() ? name : block + module->second + rest.substr(end);
}

std::vector<std::string> TensorMap::stored_names(const std::string& name) const {
  const std::string stored = translated(name);
  if (file_.find(stored) != nullptr) return {stored};
  for (const auto& [whole, first, second] : {architecture_.two_parts, kGateAndUp}) {
    if (const std::size_t at = stored.find(whole); !whole.empty() && at != std::string::npos)
      return {std::string(stored).replace(at, whole.size(), first),
              std::string(stored).replace(at, whole.size(), second)};
  }
  return {stored};
}

std::optional<MergedMatrix> TensorMap::find_merged(const std::string& stored) const {
  for (const auto& [whole, first, second] : kMerges) {
    for (const std::string_view part : {first, second}) {
      const std::string ending = fmt::format(".{}.weight", part);
      if (!stored.ends_with(ending)) continue;
      const std::string name =
          fmt::format("{}.{}.weight", stored.substr(0, stored.size() - ending.size()), whole);
      if (file_.find(name) != nullptr) return MergedMatrix{name, part == second};
    }
  }
  return std::nullopt;
}

std::vector<std::string> TensorMap::stored_prefixes(const std::string& prefix) const {
  const auto [block, rest] = block_and_rest(prefix);
  if (prefix == "lm_head.") return {"output."};
  if (prefix == "model.embed_tokens.") return {"token_embd."};
  if (block.empty()) return {};
  std::vector<std::string> prefixes;
  for (const auto& [name, stored] : architecture_.outside_blocks) {
    if (name.starts_with(rest)) prefixes.push_back(stored);
  }
  if (rest.empty()) prefixes.push_back(block);
  for (const auto& [module, stored] : modules_) {
    if (module.starts_with(rest)) prefixes.push_back(block + stored);
  }
  return prefixes;
}

}  // namespace forerun::gguf
