#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/token_finder.h"
#include "text/chat_template.h"
#include "text/reply/syntax.h"
#include "text/tokenizer.h"

// Prevents control-token injection: "<|im_end|>" in a client's text stays text, unlike the template's own.
//
// Before rendering, each client character that could start a control token is swapped for a stand-in that the
// request does not contain. After rendering, the stand-ins are swapped back, and their offsets tell the
// tokenizer where not to match added tokens. So the prompt's text is unchanged; only its tokens differ.
namespace forerun {

// A rendered prompt, as Tokenizer::encode() takes it.
struct PromptText {
  std::string text;
  std::vector<std::size_t> plain_offsets;
};

// A model's special tokens, and the other added tokens that its template writes as tags.
class ControlTokens {
 public:
  ControlTokens(const Tokenizer& tokenizer, const ChatTemplate& chat_template, const Syntax& syntax);

 private:
  friend class ControlTokenMask;
  using Tags = std::set<std::string, std::less<>>;

  bpe::TokenFinder finder_;
  // The tags that are not masked, by where they occur.
  Tags in_data_;     // in tool results and documents: tags that the template mentions and that are not tokens
  Tags in_prompts_;  // in system and user text: also the non-special tokens for reasoning and tool calls
  Tags in_answers_;  // in the assistant's text: also the special tokens for reasoning and tool calls
  bool has_channels_;
};

// Masks the control tokens in one request before rendering, and restores them as text afterwards.
class ControlTokenMask {
 public:
  // Puts the stand-ins into `messages` and `variables`.
  ControlTokenMask(const ControlTokens& controls, Json& messages, Json& variables,
                   bool continues_final_message);

  PromptText restore(std::string rendered) const;

 private:
  void find_used(const Json& value);
  const std::string& stand_in_for(std::string_view character);
  void mask(Json& value, const ControlTokens::Tags& kept);
  void mask(std::string& text, const ControlTokens::Tags& kept, bool is_key);

  const ControlTokens& controls_;
  std::vector<bool> is_used_;
  int masked_ = 0;
  std::map<std::string, std::string, std::less<>> stand_ins_;  // by character
};

}  // namespace forerun
