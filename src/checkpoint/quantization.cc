#include "checkpoint/quantization.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "base/fail.h"
#include "ops/codes.h"

namespace forerun {
namespace {

constexpr std::string_view kNvfp4Format = "nvfp4-pack-quantized";

class QuantizationReader {
 public:
  QuantizationReader(const Fields& fields, const std::string& source, const std::string& default_method)
      : fields_(fields), source_(source), method_(word(fields, "quant_method", default_method)) {}

  Quantization read() {
    if (method_.starts_with("modelopt")) {
      read_modelopt(fields_.object("quantization").value_or(fields_));
      return result_;
    }
    if (method_ == "awq") {
      read_awq();
    } else if (method_ == "gptq") {
      read_gptq();
    } else if (method_ != "compressed-tensors" && method_ != "fp8" && method_ != "mxfp4" &&
               method_ != "ascend" && method_ != "modelslim") {
      refuse(word(fields_, "quant_algo", word(fields_, "format", "")));
    }
    if (const Json* block = fields_.find("weight_block_size"); block != nullptr && *block != Json{128, 128})
      fields_.refuse("weight_block_size", "[128, 128]");
    const std::string format = word(fields_, "format", "");
    const std::vector<Fields> groups = members(fields_, "config_groups");
    for (const Fields& group : groups) read_group(group, word(group, "format", format));
    if (groups.empty()) read_format(format);
    return result_;
  }

 private:
  static std::string word(const Fields& fields, const std::string& key, const std::string& otherwise) {
    return in_lower_case(fields.text(key).value_or(otherwise));
  }

  std::vector<Fields> members(const Fields& fields, const std::string& key) const {
    std::vector<Fields> found;
    const Json* all = fields.find(key);
    if (all == nullptr || !all->is_object()) return found;
    for (const auto& [name, member] : all->items()) {
      if (member.is_object()) found.emplace_back(member, fmt::format("{}: {}.{}.", source_, key, name));
    }
    return found;
  }

  [[noreturn]] void refuse(const std::string& variant) const {
    fail(
        "{}: the model is quantised as {}, which is not supported; use its original, or a copy in FP8, W8A8, "
        "NVFP4, AWQ (GEMM, 4 bits), GPTQ (4 or 8 bits), or compressed-tensors W4A16 or W8A16",
        source_, quote(variant.empty() ? method_ : method_ + ", " + variant));
  }

  void read_codes(const Fields& fields, const std::string& bits_key, const std::string& group_key) {
    const int bits = fields.integer(bits_key).value_or(4);
    if (bits != 4 && (bits != 8 || method_ == "awq")) refuse(fmt::format("{} bits", bits));
    if (const int size = fields.integer(group_key).value_or(-1); size > 0)
      result_.group_sizes.push_back(size);
  }

  void read_awq() {
    for (const char* key : {"version", "format", "checkpoint_format"}) {
      if (const std::string layout = word(fields_, key, "gemm"); layout != "gemm") refuse(layout);
    }
    if (word(fields_, "backend", "") == "llm-awq") refuse("llm-awq");
    if (!fields_.flag("zero_point").value_or(true)) refuse("no zero points");
    read_codes(fields_, "bits", "group_size");
    read_codes(fields_, "w_bit", "q_group_size");
    result_.packing = Packing::kAwq;
  }

  void read_gptq() {
    const std::string layout = word(fields_, "checkpoint_format", word(fields_, "format", "gptq"));
    if (layout != "gptq" && layout != "gptq_v2") refuse(layout);
    if (fields_.flag("is_marlin_format").value_or(false)) refuse("marlin");
    if (const std::string type = word(fields_, "pack_dtype", "int32"); !type.ends_with("int32"))
      refuse("packed in " + type);
    read_codes(fields_, "bits", "group_size");
    for (const Fields& exception : members(fields_, "dynamic")) read_codes(exception, "bits", "group_size");
    result_.packing = layout == "gptq" ? Packing::kGptq : Packing::kGptqV2;
  }

  // Its config_groups only repeat what quant_algo and quantized_layers say.
  void read_modelopt(const Fields& fields) const {
    if (word(fields, "quant_algo", "") != "mixed_precision") return read_modelopt_layer(fields);
    for (const Fields& layer : members(fields, "quantized_layers")) read_modelopt_layer(layer);
  }

  void read_modelopt_layer(const Fields& fields) const {
    constexpr auto kSupported = std::to_array<std::string_view>(
        {"fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4"});
    const std::string algorithm = word(fields, "quant_algo", "");
    if (algorithm.empty()) return;  // only the KV cache is quantised
    if (std::ranges::count(kSupported, algorithm) == 0) refuse(algorithm);
    if (algorithm.ends_with("nvfp4")) check_nvfp4_group(fields);
  }

  void check_nvfp4_group(const Fields& fields) const {
    if (const int size = fields.integer("group_size").value_or(kNvfp4.span); size != kNvfp4.span)
      refuse(fmt::format("nvfp4 in groups of {}", size));
  }

  // Checks a compressed-tensors format, and returns whether its weights are packed into 32-bit words.
  bool read_format(const std::string& format) {
    if (method_ != "compressed-tensors" || format == "int-quantized" || format == "float-quantized" ||
        format == "naive-quantized" || format == kNvfp4Format)
      return false;
    if (format != "pack-quantized") refuse(format);
    result_.packing = Packing::kCompressed;
    return true;
  }

  void read_group(const Fields& group, const std::string& format) {
    if (format == kNvfp4Format) return check_nvfp4_group(group.object("weights").value_or(group));
    const bool is_packed = read_format(format);
    const std::optional<Fields> inputs = group.object("input_activations");
    result_.widens_bytes |= !is_packed && !inputs;
    const std::optional<Fields> weights = group.object("weights");
    if (!weights) return;
    if (const int bits = weights->integer("num_bits").value_or(8); inputs && (is_packed || bits != 8))
      refuse(fmt::format("{}, W{}A{}", format, bits, inputs->integer("num_bits").value_or(8)));
    if (!is_packed) return;
    if (const std::string type = word(*weights, "type", "int"); type != "int") refuse(format + ", " + type);
    if (const std::string by = word(*weights, "strategy", "group"); by != "group" && by != "channel")
      refuse(format + ", by " + by);
    read_codes(*weights, "num_bits", "group_size");
  }

  const Fields& fields_;
  const std::string& source_;
  std::string method_;
  Quantization result_;
};

}  // namespace

Quantization read_quantization(const Fields& quantization, const std::string& source) {
  // Some of ModelOpt's exports name no quant_method.
  const bool is_modelopt =
      quantization.find("quant_algo") != nullptr || quantization.find("quantization") != nullptr;
  return QuantizationReader(quantization, source, is_modelopt ? "modelopt" : "").read();
}

Quantization quantization_in(const std::filesystem::path& folder) {
  const std::string source = (folder / "config.json").string();
  const Json config = text_config_of(read_json(source));
  if (const auto fields = Fields(config, source + ": ").object("quantization_config"))
    return read_quantization(*fields, source);
  for (const auto& [file, method] :
       {std::pair{"quantize_config.json", "gptq"}, {"quant_config.json", "awq"}}) {
    const std::string own = (folder / file).string();
    if (is_present(own)) return QuantizationReader(Fields(read_json(own), own + ": "), own, method).read();
  }
  return {};
}

void check_modelopt_file(const std::filesystem::path& folder) {
  const std::string source = (folder / "hf_quant_config.json").string();
  if (is_present(source))
    QuantizationReader(Fields(read_json(source), source + ": "), source, "modelopt").read();
}

Json text_config_of(const Json& config) {
  Json merged = config;
  if (const auto nested = config.find("text_config"); nested != config.end() && nested->is_object())
    merged.update(*nested);
  if (config.value("tie_word_embeddings", Json()) == true) merged["tie_word_embeddings"] = true;
  return merged;
}

}  // namespace forerun
