#include "pooling/pooling_input.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace forerun {
namespace {

// Qwen3-Reranker was trained on this prompt, which only its model card gives.
constexpr const char* kQwenStart =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    "Instruct "
    "provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: ";
constexpr const char* kQwenEnd = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
constexpr const char* kQwenInstruction =
    "Given a web search query, retrieve relevant passages that answer the query";

void append(std::vector<Token>& tokens, const std::vector<Token>& more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
}

Token token_named(const Tokenizer& tokenizer, const char* name) {
  const std::optional<Token> token = tokenizer.find(name);
  if (!token) fail("the tokenizer has no token \"{}\", so this model cannot rerank; choose a reranker", name);
  return *token;
}

}  // namespace

PoolingTokenizer::PoolingTokenizer(const PoolingSpec& spec, const ModelText& text, const ModelFiles& files,
                                   const std::optional<std::string>& chat_template)
    : spec_(spec), text_(text), default_instruction_(spec.default_prompt) {
  if (spec.messages || chat_template) read_frames(files, chat_template);
  if (spec.task != Task::kRerank) return;
  const Tokenizer& tokenizer = text.need_tokenizer();
  if (spec.is_encoder()) {
    if (!tokenizer.template_tokens().has_pairs)
      fail("the tokenizer has no template for a pair of texts; fetch the reranker's tokenizer.json again");
    if (const int type = tokenizer.template_tokens().second_type;
        type >= std::min(std::get<BertConfig>(spec.body).token_types, 2))
      fail("the tokenizer gives a document the token type {}, which the model lacks; fetch both again", type);
    return;
  }
  answer_ =
      spec.answer ? *spec.answer : AnswerTokens{token_named(tokenizer, "yes"), token_named(tokenizer, "no")};
  if (plain_frame_) return;
  if (string_at(files.json("config.json"), "model_type") != "qwen3")
    fail("the reranker's prompt is unknown; give a --chat-template that writes the roles query and document");
  instructed_frame_ = {{{kQwenStart}, {"\n<Query>: "}, {"\n<Document>: "}}, kQwenEnd};
  if (default_instruction_.empty()) default_instruction_ = kQwenInstruction;
}

// The roles are those that sentence-transformers gives the texts.
void PoolingTokenizer::read_frames(const ModelFiles& files, const std::optional<std::string>& chat_template) {
  const std::optional<ChatTemplate> own = ChatTemplate::load(files, chat_template);
  const MessageFormat format = spec_.messages.value_or(MessageFormat{});
  const Json variables = Json::parse(format.variables_json);
  using Roles = std::vector<std::string>;
  Roles roles = spec_.task == Task::kRerank ? Roles{"query", "document"} : Roles{"user"};
  if (own) plain_frame_ = PromptFrame::of(*own, roles, format.has_parts, variables);
  if (!own || !plain_frame_)
    fail(
        "the model takes its input through a chat template, but has none that writes the role {}; give "
        "--chat-template",
        roles.back());
  roles.insert(roles.begin(), "system");
  try {
    instructed_frame_ = PromptFrame::of(*own, roles, format.has_parts, variables);
  } catch (const Error&) {
    // A template may refuse system messages. That matters only if there is a default instruction.
    if (!default_instruction_.empty()) throw;
  }
}

PoolingInput PoolingTokenizer::encode(const decltype(Request::prompt)& prompt, const PoolingParams& params,
                                      int max_length) const {
  const TokenLimit limit(params.truncate_to, max_length);
  const auto* text = std::get_if<std::string>(&prompt);
  const auto* ids = std::get_if<std::vector<Token>>(&prompt);
  if (!params.instruction.empty() && !instructed_frame_)
    fail("this model takes no instruction; leave it out");
  PoolingInput input;
  if (text != nullptr) {
    input = encode_text(*text, params, limit);
  } else if (ids != nullptr && !params.query) {
    input.tokens = truncate_ids(*ids, limit);
  } else {
    fail("the input must be a text{}", params.query ? "" : " or token ids");
  }
  if (input.tokens.empty()) fail("the input is empty; give it at least one token");
  text_.check_tokens(input.tokens, "the input");
  return input;
}

// If the ids end as the tokenizer ends a text, truncation keeps that end.
std::vector<Token> PoolingTokenizer::truncate_ids(std::vector<Token> ids, const TokenLimit& limit) const {
  const std::optional<Tokenizer>& tokenizer = text_.tokenizer();
  std::vector<Token> end = tokenizer ? tokenizer->template_tokens().after : std::vector<Token>();
  if (ids.size() < end.size() || !std::equal(end.rbegin(), end.rend(), ids.rbegin())) end.clear();
  ids.resize(limit.keep(ids.size() - end.size(), end.size()));
  append(ids, end);
  return ids;
}

PoolingInput PoolingTokenizer::encode_text(const std::string& text, const PoolingParams& params,
                                           const TokenLimit& limit) const {
  const std::string& instruction = params.instruction.empty() ? default_instruction_ : params.instruction;
  const bool is_instructed = instructed_frame_ && !instruction.empty();
  const std::optional<PromptFrame>& frame = is_instructed ? instructed_frame_ : plain_frame_;
  if (!frame && params.query) return encode_pair(instruction + *params.query, text, limit);
  if (!frame) return {encode_single(instruction + text, limit)};
  std::vector<std::string_view> texts;
  if (is_instructed) texts.emplace_back(instruction);
  if (params.query) texts.emplace_back(*params.query);
  texts.emplace_back(text);
  return {frame->encode(text_.need_tokenizer(), texts, limit)};
}

std::vector<Token> PoolingTokenizer::encode_single(const std::string& text, const TokenLimit& limit) const {
  const Tokenizer& tokenizer = text_.need_tokenizer();
  const TemplateTokens& around = tokenizer.template_tokens();
  std::vector<Token> tokens = tokenizer.encode_start(text, limit.enough());
  tokens.resize(limit.keep(tokens.size(), around.before.size() + around.after.size()));
  tokens.insert(tokens.begin(), around.before.begin(), around.before.end());
  append(tokens, around.after);
  return tokens;
}

// Truncation cuts the longer of the two texts first, as `tokenizers` does.
PoolingInput PoolingTokenizer::encode_pair(const std::string& query, const std::string& document,
                                           const TokenLimit& limit) const {
  const Tokenizer& tokenizer = text_.need_tokenizer();
  const auto encode = [&](const std::string& text, std::size_t count) {
    PromptText own;
    append_as_text(own, text);
    return tokenizer.encode_start(own.text, count, own.plain_offsets);
  };
  const TemplateTokens& around = tokenizer.template_tokens();
  std::vector<Token> first = encode(query, SIZE_MAX);
  // A cut document must not seem shorter than the query.
  std::vector<Token> second = encode(document, std::max(limit.enough(), first.size()));
  const std::size_t room = limit.keep(first.size() + second.size(),
                                      around.before.size() + around.between.size() + around.after.size());
  std::vector<Token>& shorter = first.size() <= second.size() ? first : second;
  std::vector<Token>& longer = &shorter == &first ? second : first;
  shorter.resize(std::min(shorter.size(), room / 2));
  longer.resize(room - shorter.size());
  PoolingInput input{around.before};
  append(input.tokens, first);
  append(input.tokens, around.between);
  if (around.second_type == 1) input.first_of_document = static_cast<int>(input.tokens.size());
  append(input.tokens, second);
  append(input.tokens, around.after);
  return input;
}

}  // namespace forerun
