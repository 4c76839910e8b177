#include "draft/drafter_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace forerun {

void check_drafter_config(const Fields& top, const Tensors& tensors, const DecoderConfig& target) {
  constexpr int kNewestFormat = 1;
  const int vocabulary =
      std::min(target.vocabulary,
               top.object("transformer_layer_config").value_or(top).count("vocab_size", target.vocabulary));
  if (const auto own = top.object("forerun"); own && own->count("format") > kNewestFormat)
    own->refuse("format", fmt::format("at most {}; update Forerun", kNewestFormat));
  if (top.count("draft_vocab_size", target.vocabulary) < vocabulary && !has_tensor(tensors, "d2t"))
    top.refuse("draft_vocab_size", fmt::format("{}, since the weights lack d2t", vocabulary));
  if (top.count("target_hidden_size", target.hidden) != target.hidden)
    top.refuse("target_hidden_size",
               fmt::format("{}, the model's; use a drafter that was made for it", target.hidden));
}

bool DefaultedFlags::flag(std::optional<bool> given, const char* key, bool otherwise) {
  if (!given) record(key, otherwise ? "true" : "false");
  return given.value_or(otherwise);
}

void DefaultedFlags::record(const char* key, const std::string& value) {
  taken_ += fmt::format("{}{} {}", taken_.empty() ? "" : ", ", key, value);
}

// Forerun's own trainer relies on the defaults, so its drafters get no notice.
void DefaultedFlags::report(const Fields& top, const Notify& notify) const {
  if (!taken_.empty() && top.find("forerun") == nullptr) notify("the drafter gets these defaults: " + taken_);
}

const Json& layer_config_of(const Json& config) {
  const auto nested = config.find("transformer_layer_config");
  return nested != config.end() && nested->is_object() ? *nested : config;
}

LlamaConfig read_drafter_shape(const Json& layer_config, const std::string& source, bool head_norms,
                               const Notify& notify) {
  Json plain = layer_config;
  for (const char* key : {"layer_types", "use_sliding_window", "quantization_config"}) plain.erase(key);
  const ConfigFields own(text_config_of(plain), source);
  LlamaConfig shape = head_norms ? read_qwen3_config(own) : read_llama_config(own);
  shape.widens_bytes = true;  // a drafter's 8-bit weights only keep its files small

  const Fields fields(layer_config, source + ": ");
  const Json* types = fields.find("layer_types");
  for (std::size_t i = 0;
       types != nullptr && types->is_array() && i < std::min(types->size(), shape.layers.size()); ++i) {
    if ((*types)[i] == "sliding_attention") shape.layers[i].attention.window = fields.count("sliding_window");
  }
  if (fields.find("rope_theta") == nullptr &&
      fields.object("rope_parameters").value_or(fields).find("rope_theta") == nullptr)
    notify("the drafter names no RoPE base, so it gets 10000");
  return shape;
}

bool has_tensor(const Tensors& tensors, const std::string& name) {
  return tensors.has(name) || tensors.has("model." + name);
}

void note_borrowed_tables(const Fields& top, const Tensors& tensors, const Notify& notify) {
  for (const char* name : {"embed_tokens.weight", "lm_head.weight"}) {
    if (!has_tensor(tensors, name) && top.find("forerun") == nullptr)
      notify(fmt::format("the drafter has no {}, so it takes the model's", name));
  }
}

}  // namespace forerun
