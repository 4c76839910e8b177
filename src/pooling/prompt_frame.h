#pragma once

#include <optional>
#include <string>
#include <vector>

#include "pooling/token_limit.h"
#include "text/chat/control_tokens.h"

namespace forerun {

// Appends a client's text. A control token that it spells, such as [SEP] or <|im_end|>, stays text.
void append_as_text(PromptText& prompt, std::string_view text);

// A language model's fixed prompt around a client's texts, such as an instruction, a query and a document.
struct PromptFrame {
  struct Gap {
    std::string before;
    bool trims = false;  // the white space around the text is dropped
  };

  // Renders a probe message for each role, and cuts the result at their texts. Nothing if the template drops,
  // repeats or reorders them. `has_parts` gives each message a list of content parts.
  static std::optional<PromptFrame> of(const ChatTemplate& chat_template,
                                       const std::vector<std::string>& roles, bool has_parts,
                                       const Json& variables);

  // Takes a text for each gap. Truncation cuts the last one and keeps `end`, where the model's result is
  // read.
  std::vector<Token> encode(const Tokenizer& tokenizer, const std::vector<std::string_view>& texts,
                            const TokenLimit& limit) const;

  std::vector<Gap> gaps;
  std::string end;
};

}  // namespace forerun
