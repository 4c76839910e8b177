#include "models/registry.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace forerun {
namespace {

struct Family {
  const char* architecture;
  const char* model_type;
  DecoderSpec (*read)(const ConfigFields& given);
};

constexpr Family kFamilies[] = {
#define FAMILY(architecture, model_type, read) {architecture, model_type, read},
#include "models/families.def"  // NOLINT(readability-duplicate-include)
#undef FAMILY
};

const Family& family_of(const Fields& fields, const std::string& source) {
  const Json* listed = fields.find("architectures");
  const Json* architecture =
      listed != nullptr && listed->is_array() && !listed->empty() ? &listed->front() : listed;
  const Json* type = fields.find("model_type");
  if (architecture == nullptr && type == nullptr)
    fields.refuse("architectures", "a list such as [\"LlamaForCausalLM\"]");
  if (type != nullptr && type->is_string() && type->get<std::string>().ends_with("_assistant"))
    fail("{}: this is an assistant, which can only draft; name it in --draft", source);
  if (type != nullptr && *type == "bert")
    fail("{}: BERT only embeds or reranks; use `forerun serve` or `forerun run --input`, on one rank",
         source);
  const Family* misnamed = nullptr;
  for (const Family& family : kFamilies) {
    if (architecture != nullptr && *architecture != family.architecture) continue;
    if (type == nullptr || *type == family.model_type) return family;
    if (architecture != nullptr && misnamed == nullptr) misnamed = &family;
  }
  if (misnamed != nullptr)
    fields.refuse("model_type", fmt::format("\"{}\" for the architecture {}", misnamed->model_type,
                                            misnamed->architecture));
  fail("the architecture {} is not supported ({}); docs/models.md lists those that are",
       quote(architecture != nullptr ? *architecture : *type), source);
}

}  // namespace

DecoderSpec read_decoder_spec(const Json& config, const std::string& source) {
  const Family& family = family_of(Fields(config, source + ": "), source);
  const ConfigFields fields(text_config_of(config), source);
  DecoderSpec spec = family.read(fields);
  spec.config.max_length = spec.info().max_length;
  if (spec.config.max_length < 2) fields.refuse("max_position_embeddings", "at least 2");
  return spec;
}

}  // namespace forerun
