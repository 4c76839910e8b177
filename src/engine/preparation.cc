#include "engine/preparation.h"

#include <algorithm>

#include "base/fail.h"
#include "runtime/tokenized_request.h"
#include "text/reply/structure.h"

namespace forerun {
namespace {

// The number of prompt tokens before a conversation's last turn. Templates close each turn with an end token.
int history_of(const std::vector<Token>& prompt, const std::vector<Token>& ends) {
  int seen = 0;
  for (int i = static_cast<int>(prompt.size()) - 1; i > 0; --i) {
    if (std::ranges::count(ends, prompt[i]) > 0 && ++seen == 2) return i;
  }
  return 0;
}

// Prepends the end of the prompt to the prediction, so that lookup matches from the first output token on.
std::vector<Token> prediction_after(const TokenizedRequest& tokenized, const std::string& prediction,
                                    const ModelText& text, int max_length) {
  std::vector<Token> tokens(tokenized.tokens.end() - std::min(tokenized.prompt_length, kMaxMatchLength),
                            tokenized.tokens.end());
  const std::vector<Token> own = text.tokenize(prediction, false);
  text.check_tokens(own, "the prediction");
  tokens.insert(tokens.end(), own.begin(), own.end());
  if (std::ssize(tokens) > max_length) tokens.resize(max_length);
  return tokens;
}

}  // namespace

Preparation prepare_request(const Request& request, const ModelText& text, int vocabulary, int max_length,
                            const std::stop_token& stop) {
  if (!text.tokenizer() && !std::ranges::all_of(request.sampling.stop, &std::string::empty))
    fail("stop strings need a tokenizer.json, which the model lacks; add it to the folder");
  const Chat* chat = std::get_if<Chat>(&request.prompt);
  const auto rules = std::make_shared<ReplyRules>();
  Preparation prepared{.output_options = {.params = request.sampling,
                                          .continues_text = chat == nullptr || chat->continue_final_message,
                                          .rules = rules,
                                          .ends_after_call = chat != nullptr && !chat->parallel_tool_calls}};
  const auto note = [&](const std::string& notice) { prepared.notices.push_back(notice); };
  auto [tokens, images] = text.encode(request, *rules, max_length, note, false, stop);
  prepared.tokenized = make_tokenized_request(std::move(tokens), request.sampling, vocabulary, max_length);
  prepared.tokenized.images = std::move(images);
  prepared.tokenized.history = history_of(prepared.tokenized.tokens, text.eos_tokens());
  text.check_tokens(request.sampling.stop_token_ids, "stop_token_ids");
  if (!request.prediction.empty())
    prepared.tokenized.prediction =
        prediction_after(prepared.tokenized, request.prediction, text, max_length);
  if (const std::optional<ReplyStructure> structure = structure_of(*rules, chat, request.grammar)) {
    prepared.make_constraint = text.grammars().compile(*structure, prepared.notices, stop);
    prepared.tokenized.sampling.ignore_eos = false;  // nothing may follow the end token
    rules->answer_opener = structure->answer_opener;
  }
  const Syntax& syntax = *rules->syntax;
  if (prepared.make_constraint || !rules->tools.empty() || rules->thinking != Thinking::kNever ||
      syntax.is_harmony || !(syntax.content_open + syntax.content_close).empty())
    prepared.output_options.shown = text.markers();

  if (!rules->tools.empty() && !text.shows_tools()) {
    prepared.notices.emplace_back(
        "the chat template does not show tools to the model; describe them in a message, or use "
        "--chat-template");
  } else if (!rules->tools.empty() && !syntax.calls_note.empty()) {
    prepared.notices.push_back(syntax.calls_note);
  }
  if (!syntax.reasoning_note.empty()) prepared.notices.push_back(syntax.reasoning_note);
  return prepared;
}

}  // namespace forerun
