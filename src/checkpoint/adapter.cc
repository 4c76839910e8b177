#include "checkpoint/adapter.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <regex>

#include "base/fail.h"
#include "checkpoint/tensor_names.h"
#include "io/fields.h"

namespace forerun {
namespace {

// PEFT's `r` or `lora_alpha`, with the overrides in `rank_pattern` or `alpha_pattern`. The first pattern that
// matches the end of a module's name wins.
class PerModuleSetting {
 public:
  PerModuleSetting(const Fields& config, const std::string& key, const std::string& patterns_key)
      : default_(config.positive(key, 8)) {
    const std::optional<Fields> patterns = config.object(patterns_key);
    if (!patterns) return;
    for (const auto& [text, value] : patterns->json().items()) {
      Pattern& pattern = patterns_.emplace_back(Pattern{"." + text, patterns->positive(text)});
      // Some adapters name each of their thousands of modules, and std::regex is slow.
      if (text.find_first_of("\\^$*+?|()[]{}") == std::string::npos) continue;
      try {
        pattern.expression.emplace("(.*\\.)?(" + text + ")");
      } catch (const std::regex_error&) {
        config.refuse(patterns_key, fmt::format("keyed by regular expressions, and {} is none", quote(text)));
      }
    }
  }

  double of(const std::string& module) const {
    const std::string dotted = "." + module;
    for (const Pattern& pattern : patterns_) {
      if (pattern.expression ? std::regex_match(module, *pattern.expression)
                             : dotted.ends_with(pattern.ending))
        return pattern.value;
    }
    return default_;
  }

 private:
  struct Pattern {
    std::string ending;
    double value;
    std::optional<std::regex> expression;
  };

  double default_;
  std::vector<Pattern> patterns_;
};

void refuse_unsupported(const Fields& config, const std::string& folder) {
  if (config.text("peft_type") != "LORA") config.refuse("peft_type", "\"LORA\"");
  const auto refuse = [&](const char* key, const Json& value) {
    fail(
        "{}: the adapter has {} = {}, which is not supported; use a plain LoRA or DoRA adapter, or a model "
        "that PEFT has merged it into",
        folder, key, quote(value));
  };
  for (const char* key :
       {"alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias",
        "target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"}) {
    if (const Json* value = config.find(key); value != nullptr && *value != false && !value->empty())
      refuse(key, *value);
  }
  // These initialisations change the base weights, so the adapter does not fit the original model.
  const Json* start = config.find("init_lora_weights");
  for (const char* method : {"pissa", "olora", "corda", "astra", "loftq", "lora_ga"}) {
    if (start != nullptr && start->is_string() && start->get<std::string>().starts_with(method))
      refuse("init_lora_weights", *start);
  }
}

// Whether the tensor belongs to an audio tower, or to a vision tower that `base` lacks.
bool is_for_absent_tower(const std::string& name, const Tensors* base) {
  for (const char* part : {".audio_tower.", ".embed_audio."}) {
    if (("." + name).find(part) != std::string::npos) return true;
  }
  return std::ranges::any_of(kTowerPrefixes, [&](const char* prefix) {
    return canonical_name(name).starts_with(prefix) && (base == nullptr || !base->has_any(prefix));
  });
}

std::filesystem::path weights_of_adapter(const std::filesystem::path& folder) {
  for (const char* name : {kAdapterConfigFile, kAdapterWeightsFile}) {
    if (!is_present(folder / name))
      fail("{} has no {}; give --lora the folder of a PEFT adapter that was saved as safetensors",
           folder.string(), name);
  }
  return folder / kAdapterWeightsFile;
}

}  // namespace

void check_adapter_config(const std::filesystem::path& folder) {
  const Json json = read_json(folder / kAdapterConfigFile);
  refuse_unsupported(Fields(json, (folder / kAdapterConfigFile).string() + ": "), folder.string());
}

Adapter::Adapter(const std::filesystem::path& path, const Notify& notify, const Tensors* base)
    : folder(path.string()), file(Checkpoint::of_file(weights_of_adapter(path))) {
  const Json json = read_json(path / kAdapterConfigFile);
  const Fields config(json, (path / kAdapterConfigFile).string() + ": ");
  refuse_unsupported(config, folder);
  const PerModuleSetting ranks(config, "r", "rank_pattern");
  const PerModuleSetting alphas(config, "lora_alpha", "alpha_pattern");
  const bool is_stabilised = config.flag("use_rslora").value_or(false);
  const bool is_dora = config.flag("use_dora").value_or(false);

  std::vector<std::string> unused;
  for (const std::string& stored_name : file.names()) {
    const StoredTensor* tensor = file.find(stored_name);
    constexpr std::string_view kWrapper = "base_model.model.";
    constexpr std::size_t kLongestName = 500;  // std::regex recurses for each character
    const std::string name = stored_name.substr(stored_name.starts_with(kWrapper) ? kWrapper.size() : 0);
    if (is_for_absent_tower(name, base)) {
      unused.push_back(name);
      continue;
    }
    if (name.size() > kLongestName)
      fail("{}: the adapter has {}, so it is for another model", folder, quote(name));
    if (tensor->dtype != "F32" && tensor->dtype != "F16" && tensor->dtype != "BF16")
      fail("{}: {} is stored as {}; use an adapter in BF16, F16 or F32", folder, name, tensor->dtype);
    const std::size_t end = std::min({name.find(".lora_"), name.find(".base_layer."), name.size()});
    const std::string module = name.substr(0, end);
    const std::string part = name.substr(end);
    const bool is_a = part == ".lora_A.weight" || part == ".lora_embedding_A";
    if (is_a || part == ".lora_B.weight" || part == ".lora_embedding_B") {
      Change& change = changes[canonical_name(module + ".weight")];
      (is_a ? change.a : change.b) = tensor;
      change.is_transposed = !part.ends_with(".weight");
      const double rank = ranks.of(module);
      change.rank = static_cast<int>(std::clamp(rank, 1.0, 1e9));
      change.scale = static_cast<float>(alphas.of(module) / (is_stabilised ? std::sqrt(rank) : rank));
    } else if (part == ".lora_magnitude_vector" || part == ".lora_magnitude_vector.weight") {
      changes[canonical_name(module + ".weight")].magnitudes = tensor;
    } else {
      const bool is_base = part.starts_with(".base_layer.");
      Change& change = changes[canonical_name(is_base ? module + part.substr(part.find('.', 1)) : name)];
      change.saved = tensor;
      change.saved_as_base = is_base;
    }
  }
  for (const auto& [name, change] : changes) {
    const bool has_a = change.a != nullptr;
    if (has_a != (change.b != nullptr) || (has_a && is_dora) != (change.magnitudes != nullptr))
      fail(
          "{}: the adapter must have lora_A and lora_B for {}, and a lora_magnitude_vector just if use_dora "
          "is true; save it again",
          folder, name);
    if (is_dora && change.is_transposed)
      fail("{}: DoRA is not supported for the embedding; use a model that PEFT has merged the adapter into",
           folder);
  }
  if (changes.empty()) fail("{}: the adapter has no tensors for a text model; leave --lora out", folder);
  if (!unused.empty())
    notify(fmt::format("{} of the adapter's tensors are not for the text model and are not used, such as {}",
                       unused.size(), unused[0]));
}

std::string adapter_fingerprint(const std::filesystem::path& folder) {
  constexpr std::uint64_t kPiece = 1 << 20;
  std::size_t hash = 0;
  std::string piece;
  for (const char* name : {kAdapterConfigFile, kAdapterWeightsFile}) {
    const Descriptor file(folder / name, O_RDONLY);
    for (std::uint64_t start = 0, size = file.size(); start < size; start += kPiece) {
      piece.resize(std::min(kPiece, size - start));
      file.read(start, std::as_writable_bytes(std::span(piece)));
      hash = hash * 31 + std::hash<std::string>()(piece);
    }
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace forerun
