#include "load/pooling_spec.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/model_files.h"
#include "io/sentence_modules.h"
#include "load/device_context.h"
#include "load/options.h"
#include "models/registry.h"

namespace forerun {
namespace {

// One of the model's JSON files. If the file may be absent and is, it has no fields.
class JsonFile {
 public:
  enum Need { kRequired, kOptional };

  JsonFile(const ModelFiles& files, const std::string& name, Need need)
      : json_(need == kRequired || files.has(name) ? files.json(name) : Json::object()),
        fields_(json_, files.source(name) + ": ") {}
  JsonFile(const JsonFile&) = delete;
  JsonFile& operator=(const JsonFile&) = delete;

  const Fields& operator*() const { return fields_; }
  const Fields* operator->() const { return &fields_; }

 private:
  Json json_;
  Fields fields_;
};

std::string architecture_of(const Fields& config) {
  const Json* listed = config.find("architectures");
  const bool is_named =
      listed != nullptr && listed->is_array() && !listed->empty() && listed->front().is_string();
  return is_named ? listed->front().get<std::string>() : "";
}

bool is_bert(const Fields& config) { return string_at(config.json(), "model_type") == "bert"; }

Task choose_task(const std::string& asked, const Fields& config, const std::vector<SentenceModule>& modules) {
  const auto has = [&](const char* type) {
    return std::ranges::count(modules, type, &SentenceModule::type) > 0;
  };
  const Task own =
      has("LogitScore") || (is_bert(config) && architecture_of(config).ends_with("ForSequenceClassification"))
          ? Task::kRerank
      : has("Pooling") || is_bert(config) || config.find("pooling_type") != nullptr ? Task::kEmbed
                                                                                    : Task::kGenerate;
  if (asked == "auto") return own;
  const Task task = asked == "embed" ? Task::kEmbed : asked == "rerank" ? Task::kRerank : Task::kGenerate;
  if (task != own && (is_bert(config) || (own != Task::kGenerate && task != Task::kGenerate)))
    fail("--task is {}, but this model {}; leave the flag out", asked, describe(own));
  return task;
}

// `key` names a class of PyTorch.
std::optional<DenseSpec::Activation> read_activation(const Fields& fields, const char* key) {
  const std::optional<std::string> name = fields.text(key);
  if (!name) return std::nullopt;
  if (name->ends_with(".Identity")) return DenseSpec::Activation::kIdentity;
  if (name->ends_with(".Tanh")) return DenseSpec::Activation::kTanh;
  if (name->ends_with(".Sigmoid")) return DenseSpec::Activation::kSigmoid;
  fields.refuse(key, "Identity, Tanh or Sigmoid");
}

// Before sentence-transformers 5.4, each mode had a flag of its own.
Pooling read_pooling(const Fields& fields) {
  struct Mode {
    const char* name;
    const char* flag;
    std::optional<Pooling> pooling;
  };
  constexpr Mode kModes[] = {{"cls", "pooling_mode_cls_token", Pooling::kFirst},
                             {"lasttoken", "pooling_mode_lasttoken", Pooling::kLast},
                             {"mean", "pooling_mode_mean_tokens", Pooling::kMean},
                             {"max", "pooling_mode_max_tokens", Pooling::kMax},
                             {"", "pooling_mode_mean_sqrt_len_tokens", {}},
                             {"", "pooling_mode_weightedmean_tokens", {}}};
  const Json* named = fields.find("pooling_mode");
  std::optional<Pooling> found;
  for (const Mode& mode : kModes) {
    if (named != nullptr ? *named != mode.name : !fields.flag(mode.flag).value_or(false)) continue;
    if (found || !mode.pooling)
      fields.refuse(mode.flag, "false: one of cls, lasttoken, mean and max is supported");
    found = mode.pooling;
  }
  if (named != nullptr && !found) fields.refuse("pooling_mode", "cls, lasttoken, mean or max");
  return found.value_or(Pooling::kMean);
}

DenseSpec read_dense(const Fields& fields, const std::filesystem::path& folder, int inputs) {
  if (fields.count("in_features") != inputs) fields.refuse("in_features", std::to_string(inputs));
  if (fields.flag("use_residual").value_or(false)) fields.refuse("use_residual", "false");
  return {folder,
          "linear",
          inputs,
          read_size(fields, "out_features", kMaxHidden),
          fields.flag("bias").value_or(true),
          read_activation(fields, "activation_function").value_or(DenseSpec::Activation::kTanh)};
}

void read_modules(const ModelFiles& files, const std::vector<SentenceModule>& modules, PoolingSpec& spec) {
  bool has_pooled = false;
  for (const auto& [type, folder] : modules) {
    const auto config = [&] { return JsonFile(files, folder + "/config.json", JsonFile::kRequired); };
    if (type == "Transformer" && folder.empty()) continue;
    if (type == "Pooling" && spec.task == Task::kEmbed && !std::exchange(has_pooled, true)) {
      const JsonFile own = config();
      spec.pooling = read_pooling(*own);
      if (!spec.default_prompt.empty() && !own->flag("include_prompt").value_or(true))
        own->refuse("include_prompt", "true in a model with a default prompt");
    } else if (type == "Dense" && has_pooled && !spec.normalizes) {
      const int inputs = spec.dense.empty() ? spec.hidden : spec.dense.back().outputs;
      spec.dense.push_back(read_dense(*config(), files.path() / folder, inputs));
    } else if (type == "Normalize" && has_pooled) {
      spec.normalizes = true;
    } else if (type == "LogitScore" && spec.scores_by_tokens()) {
      const JsonFile own = config();
      spec.answer = {own->integer("true_token_id").value_or(-1), own->integer("false_token_id")};
    } else {
      fail("{}: the module {} is not supported in this place; docs/embeddings.md lists those that are",
           files.source(kModulesFile), quote(type));
    }
  }
}

void read_encoder(const Fields& config, const std::string& source, PoolingSpec& spec) {
  const BertConfig bert = read_bert(ConfigFields(config.json(), source));
  spec.body = bert;
  spec.vocabulary = bert.vocabulary;
  spec.hidden = bert.hidden;
  spec.positions = bert.positions;
  if (spec.task != Task::kRerank) return;
  const Json* labels = config.find("id2label");
  if ((labels != nullptr ? std::ssize(*labels) : config.integer("num_labels").value_or(2)) != 1)
    config.refuse("id2label", "a single label, as a reranker has");
  spec.pooling = Pooling::kFirst;
  spec.dense = {{{}, "pooler.dense", bert.hidden, bert.hidden, true, DenseSpec::Activation::kTanh},
                {{}, "classifier", bert.hidden, 1}};
}

void read_decoder(const Fields& config, const std::string& source, PoolingSpec& spec) {
  if (!config.flag("is_causal").value_or(true))
    config.refuse("is_causal", "true, since decoders run causally");
  if (config.json().value("use_bidirectional_attention", Json()) == true)
    config.refuse("use_bidirectional_attention", "false, since decoders run causally");
  if (const std::optional<Fields> own_code = config.object("auto_map");
      own_code && own_code->find("AutoModel"))
    own_code->refuse("AutoModel", "absent, since Forerun does not run a model's own code");
  // sentence-transformers saves a decoder without its head, under a class such as Qwen3Model.
  Json json = config.json();
  if (architecture_of(config).ends_with("Model")) json.erase("architectures");
  DecoderSpec decoder = read_decoder_spec(json, source);
  if (const ModelInfo info = decoder.info(); info.recurrent_layers > 0 || info.streams > 1)
    fail("{}: a model with recurrent layers or hyper-connections cannot embed or rerank; choose another",
         source);
  if (spec.task == Task::kRerank && decoder.config.logit_softcap > 0)
    fail("{}: a model that caps its logits cannot rerank; choose another", source);
  spec.vocabulary = decoder.config.vocabulary;
  spec.hidden = decoder.config.hidden;
  spec.positions = decoder.config.max_length;
  spec.pooling = Pooling::kLast;
  spec.body = std::move(decoder);
}

void read_text_settings(const ModelFiles& files, const Fields& config, PoolingSpec& spec) {
  const JsonFile own(files, kSentenceConfigFile, JsonFile::kOptional);
  const JsonFile tokenizer(files, "tokenizer_config.json", JsonFile::kOptional);
  const double limit = own->find("max_seq_length") != nullptr
                           ? own->count("max_seq_length")
                           : tokenizer->positive("model_max_length", spec.positions);
  spec.max_length = static_cast<int>(std::clamp<double>(limit, 1, spec.positions));
  if (const std::optional<Fields> message = own->object("modality_config").value_or(*own).object("message")) {
    const auto variables = own->object("processing_kwargs").value_or(*own).object("chat_template");
    spec.messages = {message->text("format") == "structured",
                     variables ? dump_json(variables->json()) : "{}"};
  }

  const JsonFile model(files, kSentenceModelFile, JsonFile::kOptional);
  if (const std::optional<std::string> name = model->text("default_prompt_name"))
    spec.default_prompt = model->object("prompts").value_or(*model).required_text(*name);
  if (model->find("truncate_dim") != nullptr) spec.dimensions = model->count("truncate_dim");
  if (const std::string type = model->text("model_type").value_or("SentenceTransformer");
      spec.task == Task::kEmbed && type != "SentenceTransformer")
    model->refuse("model_type", "SentenceTransformer in a model that pools");
  // A language model's score is always the probability of "yes" against "no", as in vLLM.
  if (spec.scores_by_tokens()) return;
  const Fields saved = config.object("sentence_transformers").value_or(config);
  for (const auto& activation :
       {read_activation(config, "sbert_ce_default_activation_function"),
        read_activation(saved, "activation_fn"), read_activation(*model, "activation_fn")})
    spec.score_activation = activation.value_or(spec.score_activation);
}

// A GGUF file has only this key. llama.cpp normalises every embedding, so Forerun does too.
void read_gguf_pooling(const Fields& config, PoolingSpec& spec) {
  constexpr Pooling kTypes[] = {Pooling::kMean, Pooling::kFirst, Pooling::kLast};
  const int type = config.count("pooling_type");
  if (type > std::ssize(kTypes)) config.refuse("pooling_type", "1, 2 or 3; a reranker needs safetensors");
  spec.pooling = kTypes[type - 1];
  spec.normalizes = true;
}

void check_options_for(Task task, const EngineOptions& options) {
  if (options.prompt_form != PromptForm::kAny)
    fail("this model {}, and generates no text; use `forerun serve`, or `forerun run --input`",
         describe(task));
  const bool names_drafter = options.draft != "auto" && options.draft != "none";
  for (const auto& [is_set, what] : {std::pair{wants_ranks(options.parallel), "several ranks"},
                                     {!options.lora.empty(), "--lora"},
                                     {!options.mmproj.empty(), "--mmproj"},
                                     {names_drafter || options.draft_function, "a drafter"}}) {
    if (is_set) fail("a model that {} does not run with {}; leave that out", describe(task), what);
  }
}

}  // namespace

std::optional<PoolingSpec> read_pooling_spec(const EngineOptions& options, const Notify& notify) {
  const ModelFiles files(options.model);
  if (!files.has("config.json")) return std::nullopt;  // open_model_folder() reports that
  const JsonFile config(files, "config.json", JsonFile::kRequired);
  const std::vector<SentenceModule> modules = files.has(kModulesFile) && options.task != "generate"
                                                  ? read_sentence_modules(files.path())
                                                  : std::vector<SentenceModule>();
  PoolingSpec spec{.task = choose_task(options.task, *config, modules)};
  if (spec.task == Task::kGenerate) return std::nullopt;
  check_options_for(spec.task, options);
  (is_bert(*config) ? read_encoder : read_decoder)(*config, files.source("config.json"), spec);
  read_text_settings(files, *config, spec);
  read_modules(files, modules, spec);
  check_max_model_len(options, spec.positions);
  if (modules.empty() && config->find("pooling_type") != nullptr) {
    read_gguf_pooling(*config, spec);
  } else if (modules.empty() && spec.task == Task::kEmbed) {
    notify(fmt::format("the model has no {}, so an embedding is {}, and is not normalised", kModulesFile,
                       is_bert(*config) ? "the mean of the tokens' states" : "the last token's state"));
  }
  return spec;
}

}  // namespace forerun
