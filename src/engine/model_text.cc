#include "engine/model_text.h"

#include <nlohmann/json.hpp>
#include <set>

#include "base/fail.h"
#include "io/fields.h"
#include "model/config.h"
#include "text/special_tokens.h"

namespace forerun {
namespace {

void read_eos_tokens(const Fields& fields, std::set<Token>& tokens) {
  const Json* listed = fields.find("eos_token_id");
  if (listed == nullptr) return;
  for (const Json& entry : *listed) {  // a number iterates as a list of one
    const std::optional<int> token = as_integer(entry);
    if (!token) fields.refuse("eos_token_id", "a token id or a list of them");
    tokens.insert(*token);
  }
}

// Clients send content as a list of parts, which the templates of text models do not expect.
void join_text_parts(Json& message, std::size_t index) {
  const Fields fields(message, fmt::format("messages[{}].", index));
  if (!fields.text("role")) fields.refuse("role", "a string");
  const Json* content = fields.find("content");
  if (content != nullptr ? content->is_string() : fields.find("tool_calls") != nullptr) return;
  const char* wanted = "a string or a list of text parts";
  if (content == nullptr || !content->is_array()) fields.refuse("content", wanted);
  std::string joined;
  for (const Json& part : *content) {
    if (!part.contains("text") || !part["text"].is_string()) fields.refuse("content", wanted);
    joined += (&part == &content->front() ? "" : "\n") + part["text"].get<std::string>();
  }
  message["content"] = joined;
}

}  // namespace

ModelText::ModelText(const std::filesystem::path& folder, int vocabulary, const Notify& notify)
    : vocabulary_(vocabulary), chat_template_(ChatTemplate::load(folder)) {
  std::set<Token> eos;
  read_eos_tokens(
      Fields(text_config_of(read_json(folder / "config.json")), (folder / "config.json: ").string()), eos);

  if (const auto path = folder / "generation_config.json"; std::filesystem::exists(path)) {
    const Json config = read_json(path);
    const Fields fields(config, path.string() + ": ");
    read_eos_tokens(fields, eos);
    default_sampling_.repetition_penalty =
        static_cast<float>(fields.number("repetition_penalty").value_or(1));
    samples_by_default_ = fields.flag("do_sample").value_or(false);
    if (samples_by_default_) {
      default_sampling_.temperature = static_cast<float>(fields.number("temperature").value_or(1));
      default_sampling_.top_k = fields.integer("top_k").value_or(0);
      default_sampling_.top_p = static_cast<float>(fields.number("top_p").value_or(1));
      default_sampling_.min_p = static_cast<float>(fields.number("min_p").value_or(0));
    }
  }

  if (const auto path = folder / "tokenizer.json"; std::filesystem::exists(path)) {
    const Tokenizer& tokenizer = tokenizer_.emplace(path);
    if (const auto token = tokenizer.find(read_special_tokens(folder)["eos_token"])) eos.insert(*token);
  } else {
    notify(fmt::format("{} has no tokenizer.json, so prompts must be token ids and answers have no text",
                       folder.string()));
  }
  eos_tokens_.assign(eos.begin(), eos.end());
}

std::vector<Token> ModelText::encode(const decltype(Request::prompt)& prompt) const {
  std::vector<Token> tokens;
  if (const auto* chat = std::get_if<Chat>(&prompt)) {
    tokens = tokenize(render(*chat), false);  // the template writes BOS itself
  } else if (const auto* text = std::get_if<std::string>(&prompt)) {
    tokens = tokenize(*text, true);
  } else {
    tokens = std::get<std::vector<Token>>(prompt);
  }
  if (tokens.empty()) fail("the prompt is empty; give it at least one token");
  for (const Token token : tokens) {
    if (token < 0 || token >= vocabulary_)
      fail("the prompt has the token id {}, but the model's ids are 0 to {}", token, vocabulary_ - 1);
  }
  return tokens;
}

std::vector<Token> ModelText::tokenize(const std::string& text, bool add_special_tokens) const {
  if (!tokenizer_)
    fail("the model has no tokenizer.json; add it to the folder, or give the prompt as token ids");
  return tokenizer_->encode(text, add_special_tokens);
}

std::string ModelText::render(const Chat& chat) const {
  if (!chat_template_) fail("the model has no chat template; use --raw, or `prompt` in place of `messages`");
  Json messages = parse_json(chat.messages_json, "messages");
  if (!messages.is_array() || messages.empty())
    fail("messages is {}, but must be a list with at least one message", quote(messages));
  for (std::size_t i = 0; i < messages.size(); ++i) {
    if (!messages[i].is_object())
      fail("messages[{}] is {}, but must be an object with role and content", i, quote(messages[i]));
    join_text_parts(messages[i], i);
  }
  Json variables = parse_json(chat.variables_json, "the template's variables");
  if (!variables.is_object())
    fail("the template's variables are {}, but must be an object", quote(variables));
  variables.emplace("add_generation_prompt", true);
  return chat_template_->render(messages, variables);
}

}  // namespace forerun
