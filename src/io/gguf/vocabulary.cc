#include "io/gguf/vocabulary.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <unordered_set>

#include "base/fail.h"
#include "io/gguf/pipelines.h"

namespace forerun::gguf {
namespace {

enum TokenType { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// Known EOS tokens. The metadata has room for only one eos, eot and eom id, and chat models stop on more.
constexpr std::array<std::string_view, 15> kEosTokens{
    "<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>",
    "<|return|>",    "<|call|>",   "<eos>",           "<turn|>",    "<|tool_response>",
    "<end_of_turn>", "[EOS]",      "[EOT]",           "[e~[",       "<｜end▁of▁sentence｜>"};

struct Vocabulary {
  explicit Vocabulary(const File& file)
      : fields(file.metadata()), tokens(file.strings("tokenizer.ggml.tokens")) {
    const char* key = "tokenizer.ggml.token_type";
    std::vector<double> stored = file.numbers(key);
    if (stored.empty()) stored.assign(tokens.size(), kNormal);
    if (stored.size() != tokens.size()) fields.refuse(key, "as long as tokenizer.ggml.tokens");
    for (const double type : stored) {
      if (type < int{kNormal} || type > int{kByte}) fields.refuse(key, "a list of numbers from 1 to 6");
      // Published files of Gemma 4 call <eos> a normal token.
      const bool ends = type == int{kNormal} && std::ranges::count(kEosTokens, tokens[types.size()]) > 0;
      types.push_back(ends ? kControl : static_cast<int>(type));
    }
  }

  bool is_added(std::size_t id) const { return types[id] >= kUnknown && types[id] <= kUserDefined; }

  // `role` is "bos", "eos" and so on. For "none", converters write -1, sometimes as an unsigned number.
  std::optional<int> id_of(const char* role) const {
    const std::string key = fmt::format("tokenizer.ggml.{}_token_id", role);
    const double id = fields.number(key).value_or(-1);
    if (id == -1 || id == UINT32_MAX) return std::nullopt;
    if (id < 0 || (!tokens.empty() && id >= static_cast<double>(tokens.size())))
      fields.refuse(key, fmt::format("the id of one of the {} tokens", tokens.size()));
    return fields.integer(key);
  }

  Fields fields;
  std::vector<std::string> tokens;
  std::vector<int> types;
};

// The spellings of the tokens that end a turn. Some of them do so only in certain families.
std::vector<std::string_view> stop_spellings(const Vocabulary& vocabulary) {
  const auto has = [&](std::string_view token, bool as_control = false) {
    const auto id = std::ranges::find(vocabulary.tokens, token) - vocabulary.tokens.begin();
    return id < std::ssize(vocabulary.tokens) && (!as_control || vocabulary.types[id] == kControl);
  };
  std::vector<std::string_view> stops(kEosTokens.begin(), kEosTokens.end());
  if (has("<|observation|>")) stops.insert(stops.end(), {"<|user|>", "<|observation|>"});  // GLM
  if (!has("<|call|>")) stops.emplace_back("<|end|>");  // Phi; in gpt-oss it ends one message of a turn
  if (has("</s>", true)) stops.emplace_back("</s>");    // Mistral and Nemotron; in Gemma it is an HTML tag
  return stops;
}

// Quotes a JSON string. Invalid UTF-8 is left in, for the tokenizer to refuse.
std::string in_quotes(std::string_view text) {
  std::string out = "\"";
  append_escaped(out, text);
  return out += '"';
}

void add_item(std::string& list, const std::string& item) { list.append(list.empty() ? "" : ",") += item; }

std::string listed_merges(const File& file) {
  const char* key = "tokenizer.ggml.merges";
  if (file.metadata().find(key) == nullptr) file.metadata().refuse(key, "a list of strings");
  std::string merges;
  for (const std::string& merge : file.strings(key)) add_item(merges, in_quotes(merge));
  return merges;
}

// Derives BPE merges from SentencePiece scores: any two tokens that spell a third merge, best score first.
std::string implied_merges(const File& file, const Vocabulary& vocabulary) {
  constexpr std::size_t kLongestPiece = 512;  // in bytes; SentencePiece's own limit is 16 characters
  const std::vector<std::string>& tokens = vocabulary.tokens;
  const std::vector<double> scores = file.numbers("tokenizer.ggml.scores");
  if (scores.size() != tokens.size())
    vocabulary.fields.refuse("tokenizer.ggml.scores", "as long as tokenizer.ggml.tokens");
  std::unordered_set<std::string_view> pieces;
  std::vector<std::pair<double, std::size_t>> order;
  for (std::size_t id = 0; id < tokens.size(); ++id) {
    if (vocabulary.types[id] != kNormal) continue;
    if (tokens[id].size() > kLongestPiece)
      fail("{}: token {} is longer than {} bytes; convert the model again", file.name(), id, kLongestPiece);
    pieces.insert(tokens[id]);
    order.emplace_back(-scores[id], id);
  }
  std::sort(order.begin(), order.end());
  std::string merges;
  for (const auto& [score, id] : order) {
    const std::string_view token = tokens[id];
    for (std::size_t cut = 1; cut < token.size(); ++cut) {
      if (pieces.contains(token.substr(0, cut)) && pieces.contains(token.substr(cut)))
        add_item(merges,
                 fmt::format("[{},{}]", in_quotes(token.substr(0, cut)), in_quotes(token.substr(cut))));
    }
  }
  return merges;
}

Json post_processor(const Vocabulary& vocabulary, const Pipeline& pipeline) {
  Json processor{{"type", "TemplateProcessing"}, {"single", Json::array()}};
  const auto add = [&](const char* role, bool by_default, bool always = false) {
    if (!always &&
        !vocabulary.fields.flag(fmt::format("tokenizer.ggml.add_{}_token", role)).value_or(by_default))
      return;
    const std::optional<int> id = vocabulary.id_of(role);
    if (!id) vocabulary.fields.refuse(fmt::format("tokenizer.ggml.{}_token_id", role), "the token to add");
    processor["single"].push_back({{"SpecialToken", {{"id", role}}}});
    processor["special_tokens"][role]["ids"] = Json::array({*id});
  };
  add("bos", pipeline.adds_bos, pipeline.needs_bos);
  processor["single"].push_back({{"Sequence", {{"id", "A"}}}});
  add("eos", false);
  return processor;
}

// Phi-3's tokenizer.json drops the white space after most added tokens, such as the newline that its template
// writes after <|user|>. GGUF does not record that.
bool strips_space_after(const Vocabulary& vocabulary, const Pipeline& pipeline, std::size_t id) {
  constexpr std::array<std::string_view, 3> kExceptions{"<unk>", "<s>", "<|endoftext|>"};
  return pipeline.is_sentencepiece && vocabulary.fields.text("general.architecture") == "phi3" &&
         std::ranges::count(kExceptions, vocabulary.tokens[id]) == 0;
}

// The id at which model.vocab ends. Trailing added tokens are left out, so that they do not count when a
// drafter's tokenizer is compared. Their ids continue from model.vocab's size, so it must have no gap.
std::size_t end_of_table(const Vocabulary& vocabulary) {
  std::size_t end = vocabulary.tokens.size();
  while (end > 0 && vocabulary.types[end - 1] == kUnused) --end;
  if (std::ranges::count(std::span(vocabulary.types).first(end), int{kUnused}) > 0) return end;
  while (end > 0 && vocabulary.is_added(end - 1) && vocabulary.types[end - 1] != kUnknown) --end;
  return end;
}

}  // namespace

bool has_tokenizer(const File& file) {
  const std::string model = file.metadata().text("tokenizer.ggml.model").value_or("none");
  return model != "none" && model != "no_vocab";
}

std::string tokenizer_of(const File& file) {
  const Pipeline pipeline = pipeline_of(file.metadata());
  const Vocabulary vocabulary(file);
  if (vocabulary.tokens.empty()) file.metadata().refuse("tokenizer.ggml.tokens", "a list of tokens");
  const std::size_t end = end_of_table(vocabulary);
  std::string table;
  std::string added;
  std::string unknown = "null";
  for (std::size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    const int type = vocabulary.types[id];
    const std::string token = in_quotes(vocabulary.tokens[id]);
    if (id < end && type != kUnused) add_item(table, fmt::format("{}:{}", token, id));
    if (type == kUnknown && pipeline.is_sentencepiece) unknown = token;
    if (vocabulary.is_added(id))
      add_item(added, fmt::format(R"({{"content":{},"special":{},"rstrip":{},"normalized":false}})", token,
                                  type != kUserDefined, strips_space_after(vocabulary, pipeline, id)));
  }
  std::string merges;
  if (!pipeline.merges_by_id)
    merges = pipeline.has_merges ? listed_merges(file) : implied_merges(file, vocabulary);
  return fmt::format(
      R"({{{},"post_processor":{},"added_tokens":[{}],"model":{{"ignore_merges":{},"merge_by_id":{},)"
      R"("byte_fallback":{},"fuse_unk":true,"unk_token":{},"vocab":{{{}}},"merges":[{}]}}}})",
      pipeline.steps, post_processor(vocabulary, pipeline).dump(), added, pipeline.ignores_merges,
      pipeline.merges_by_id, pipeline.is_sentencepiece, unknown, table, merges);
}

Json tokenizer_config_of(const File& file) {
  const Vocabulary vocabulary(file);
  Json config = Json::object();
  for (const auto& [name, role] : {std::pair{"bos_token", "bos"},
                                   {"eos_token", "eos"},
                                   {"unk_token", "unknown"},
                                   {"pad_token", "padding"}}) {
    const std::optional<int> id = vocabulary.id_of(role);
    if (id && !vocabulary.tokens.empty()) config[name] = vocabulary.tokens[*id];
  }
  for (const auto& [name, key] :
       {std::pair{"default", "tokenizer.chat_template"}, {"tool_use", "tokenizer.chat_template.tool_use"}}) {
    if (const auto source = vocabulary.fields.text(key)) config["chat_template"][name] = *source;
  }
  return config;
}

Json generation_config_of(const File& file) {
  const Vocabulary vocabulary(file);
  std::vector<int> ends;
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const std::optional<int> id = vocabulary.id_of(role)) ends.push_back(*id);
  }
  const std::vector<std::string_view> stops = stop_spellings(vocabulary);
  for (int id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    if (vocabulary.is_added(id) && std::ranges::count(stops, vocabulary.tokens[id]) > 0) ends.push_back(id);
  }
  Json config{{"eos_token_id", ends}};
  for (const auto& [name, key] :
       {std::pair{"temperature", "temp"}, {"top_k", "top_k"}, {"top_p", "top_p"}, {"min_p", "min_p"}}) {
    if (const auto value = vocabulary.fields.number(std::string("general.sampling.") + key))
      config.update({{name, *value}, {"do_sample", true}});
  }
  config["repetition_penalty"] = vocabulary.fields.number("general.sampling.penalty_repeat").value_or(1);
  return config;
}

}  // namespace forerun::gguf
