#include "layers/rope.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

namespace forerun {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Each scaling slows some frequencies by `factor`, keeps others, and blends those between.
// slowed(pair) is the weight of the slowed frequency in the blend.
void slow_down(Rope& rope, double factor, auto slowed) {
  for (std::size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
    const double share = std::clamp(slowed(pair), 0.0, 1.0);
    rope.frequencies[pair] = static_cast<float>(rope.frequencies[pair] * (1 - share + share / factor));
  }
}

void scale_llama3(Rope& rope, const Fields& scaling, double trained) {
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high < low) scaling.refuse("high_freq_factor", "at least low_freq_factor");
  slow_down(rope, scaling.positive("factor"), [&](std::size_t pair) {
    const double turns = trained * rope.frequencies[pair] / kTurn;
    return turns >= high ? 0.0 : turns <= low ? 1.0 : (high - turns) / (high - low);
  });
}

void scale_yarn(Rope& rope, const Fields& scaling, double trained, double theta) {
  const double factor = scaling.positive("factor", rope.max_length / trained);
  const auto pairs = static_cast<double>(rope.frequencies.size());
  // The pair that makes a given number of turns over the trained context.
  const auto pair_with = [&](const char* turns, double otherwise) {
    return pairs * std::log(trained / (kTurn * scaling.positive(turns, otherwise))) / std::log(theta);
  };
  const bool truncate = scaling.flag("truncate").value_or(true);
  const double fast = pair_with("beta_fast", 32);
  const double slow = pair_with("beta_slow", 1);
  const double first = std::max(truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(truncate ? std::ceil(slow) : slow, 2 * pairs - 1);
  slow_down(rope, factor, [&](std::size_t pair) {
    return (static_cast<double>(pair) - first) / (first == last ? 0.001 : last - first);
  });

  const auto mscale = [&](double weight) { return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor); };
  const double own = scaling.number("mscale").value_or(0);
  const double shared = scaling.number("mscale_all_dim").value_or(0);
  const double implied = own != 0 && shared != 0 ? mscale(own) / mscale(shared) : mscale(1);
  rope.magnitude = static_cast<float>(scaling.positive("attention_factor", implied));
  rope.mla_score_scale = static_cast<float>(mscale(shared) * mscale(shared));
  // Model cards tell users to add YaRN to a config without raising max_position_embeddings.
  rope.max_length = std::max(rope.max_length, static_cast<int>(std::min(trained * factor, 1e9)));
}

// LongRoPE has a divisor for each frequency, and GGUF stores Llama 3's scaling that way too.
void divide(std::vector<float>& frequencies, const Fields& scaling, const char* key) {
  const Json divisors = scaling.json().value(key, Json());
  const auto fits = [](const Json& divisor) { return divisor.is_number() && divisor.get<double>() > 0; };
  if (!divisors.is_array() || divisors.size() != frequencies.size() || !std::ranges::all_of(divisors, fits))
    scaling.refuse(key, "a number above 0 for each frequency");
  for (std::size_t pair = 0; pair < divisors.size(); ++pair) frequencies[pair] /= divisors[pair].get<float>();
}

void scale_longrope(Rope& rope, const Fields& scaling, double trained) {
  rope.long_frequencies = rope.frequencies;
  divide(rope.frequencies, scaling, "short_factor");
  divide(rope.long_frequencies, scaling, "long_factor");
  rope.short_length = static_cast<int>(std::min(trained, 1e9));
  const double factor = scaling.positive("factor", rope.max_length / trained);
  rope.magnitude = static_cast<float>(scaling.positive(
      "attention_factor", factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(trained))));
}

}  // namespace

Fields rope_fields(const Fields& config, const std::string& layer_type) {
  static const Json nothing = Json::object();
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    const std::optional<Fields> found = config.object(key);
    if (!found || config.find(key)->empty()) continue;
    const bool by_layer_type =
        std::ranges::any_of(*config.find(key), [](const Json& value) { return value.is_object(); });
    if (!by_layer_type) return *found;
    if (const auto own = found->object(layer_type)) return *own;
    found->refuse(layer_type, "an object, since the model has such layers");
  }
  return {nothing, ""};
}

void Rope::scale_scores(double scale, int head_dim) {
  gain = static_cast<float>(std::sqrt(scale * std::sqrt(head_dim)));
}

void Rope::disable() {
  std::ranges::fill(frequencies, 0);
  long_frequencies.clear();
}

Rope plain_rope(double base, int head_dim) {
  Rope rope{.base = base};
  for (int element = 0; element < head_dim; element += 2) {
    // In float, as models were trained: over thousands of positions the last bit matters.
    rope.frequencies.push_back(
        1 / std::pow(static_cast<float>(base), static_cast<float>(element) / static_cast<float>(head_dim)));
  }
  return rope;
}

RopeSections read_rope_sections(const Fields& config, RopeSections usual) {
  const Fields rope = rope_fields(config, "full_attention");
  const Json* listed = rope.find("mrope_section");
  if (listed == nullptr) return usual;
  const auto fits = [](const Json& entry) { return as_integer(entry) >= 0 && as_integer(entry) <= 1024; };
  if (!listed->is_array() || listed->size() < 3 || !std::ranges::all_of(*listed, fits))
    rope.refuse("mrope_section", "three numbers of frequencies");
  return {(*listed)[1].get<int>(), (*listed)[2].get<int>()};
}

std::optional<double> partial_rotary_factor(const Fields& config, const std::string& layer_type) {
  const std::optional<double> own = rope_fields(config, layer_type).number("partial_rotary_factor");
  return own ? own : config.number("partial_rotary_factor");
}

Rope read_rope(const Fields& config, const std::string& layer_type, int head_dim, int max_positions,
               int rotary_dim) {
  const Fields scaling = rope_fields(config, layer_type);
  const char* type_key = scaling.find("rope_type") != nullptr ? "rope_type" : "type";
  const std::string type = scaling.text(type_key).value_or("default");
  for (const Fields* fields : {&config, &scaling}) {
    if (rotary_dim == 0 && type != "proportional" && fields->number("partial_rotary_factor").value_or(1) != 1)
      fields->refuse("partial_rotary_factor", "1 for this architecture");
  }
  const double theta = scaling.positive("rope_theta", config.positive("rope_theta", 10'000));
  Rope rope = plain_rope(theta, rotary_dim > 0 ? rotary_dim : head_dim);
  rope.max_length = max_positions;

  const char* trained_key = "original_max_position_embeddings";
  const double trained = config.positive(trained_key, scaling.positive(trained_key, max_positions));
  // Dynamic scaling begins only past max_position_embeddings, so it changes nothing.
  if (type == "longrope" || scaling.find("long_factor") != nullptr) {  // early Phi-3 files say su or yarn
    scale_longrope(rope, scaling, trained);
    rope.long_frequencies.resize(head_dim / 2);
  } else if (type == "linear") {
    slow_down(rope, scaling.positive("factor"), [](std::size_t) { return 1.0; });
  } else if (type == "proportional") {
    slow_down(rope, scaling.positive("factor", 1), [](std::size_t) { return 1.0; });
    rope.frequencies.resize(static_cast<int>(
        std::clamp(partial_rotary_factor(config, layer_type).value_or(1), 0.0, 1.0) * head_dim / 2));
  } else if (type == "llama3") {
    scale_llama3(rope, scaling, trained);
  } else if (type == "yarn") {
    scale_yarn(rope, scaling, trained, theta);
  } else if (type != "default" && type != "dynamic") {
    scaling.refuse(type_key, "one of default, linear, dynamic, llama3, yarn, longrope, proportional");
  }
  if (scaling.find("divisors") != nullptr) divide(rope.frequencies, scaling, "divisors");
  rope.frequencies.resize(head_dim / 2);
  return rope;
}

}  // namespace forerun
