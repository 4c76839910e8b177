#include "pooling/prompt_frame.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/bpe/characters.h"
#include "text/utf8.h"

namespace forerun {

void append_as_text(PromptText& prompt, std::string_view text) {
  for (std::size_t i = 0; (i = text.find_first_of("<[", i)) != std::string::npos; ++i)
    prompt.plain_offsets.push_back(prompt.text.size() + i);
  prompt.text += text;
}

std::optional<PromptFrame> PromptFrame::of(const ChatTemplate& chat_template,
                                           const std::vector<std::string>& roles, bool has_parts,
                                           const Json& variables) {
  const auto probe_of = [](const std::string& role, bool is_trimmed) {
    return fmt::format("{1}Probe{0}{1}", role, is_trimmed ? "" : "\t");
  };
  Json messages = Json::array();
  for (const std::string& role : roles) {
    const Json text = probe_of(role, false);
    messages.push_back(
        {{"role", role}, {"content", has_parts ? Json::array({{{"type", "text"}, {"text", text}}}) : text}});
  }
  PromptFrame frame{.end = chat_template.render(messages, variables)};
  for (const std::string& role : roles) {
    const bool trims = frame.end.find(probe_of(role, false)) == std::string::npos;
    const std::string probe = probe_of(role, trims);
    const std::size_t at = frame.end.find(probe);
    if (at == std::string::npos || at != frame.end.rfind(probe)) return std::nullopt;
    frame.gaps.push_back({frame.end.substr(0, at), trims});
    frame.end.erase(0, at + probe.size());
  }
  return frame;
}

std::vector<Token> PromptFrame::encode(const Tokenizer& tokenizer, const std::vector<std::string_view>& texts,
                                       const TokenLimit& limit) const {
  PromptText prompt;
  const auto encoded = [&] { return tokenizer.encode(prompt.text, false, prompt.plain_offsets); };
  std::size_t before_last = 0;
  for (std::size_t i = 0; i < gaps.size(); ++i) {
    prompt.text += gaps[i].before;
    if (i + 1 == gaps.size()) before_last = encoded().size();
    std::string_view text = texts[i];
    if (gaps[i].trims && is_valid_utf8(text)) {  // the tokenizer refuses any other text
      text.remove_prefix(bpe::leading_space(text));
      text.remove_suffix(bpe::trailing_space(text));
    }
    append_as_text(prompt, text);
  }
  prompt.text += end;
  std::vector<Token> tokens = encoded();
  // Tokens may merge at the last text's edges, so the parts' counts may add up to more than the whole.
  const std::size_t after_last = std::min(tokenizer.encode(end, false).size(), tokens.size());
  const std::size_t fixed = std::min(before_last + after_last, tokens.size());
  const std::size_t dropped = tokens.size() - fixed - limit.keep(tokens.size() - fixed, fixed);
  const auto cut = tokens.end() - static_cast<std::ptrdiff_t>(after_last);
  tokens.erase(cut - static_cast<std::ptrdiff_t>(dropped), cut);
  return tokens;
}

}  // namespace forerun
